// The served models, as the first page and the form name them.

import { plural } from "./format.js";

// A tone and a text.
export function modelState(model) {
  if (model.live_workers) return ["good", plural(model.live_workers, "worker")];
  if (model.loading_workers) return ["busy", "Loading"];
  if (model.load_error) return ["bad", "Failed to load"];
  return model.ready ? ["idle", "Loads on demand"] : ["warn", "No live worker"];
}

// For a `choice`. Models that write come first, and among them those that can start at once.
export function modelChoices(models, kind) {
  const rank = (model) => 2 * (model.kind !== "generation") + !model.live_workers;
  const label = (model) =>
    `${model.id} (${model.kind}${model.live_workers ? "" : `, ${modelState(model)[1].toLowerCase()}`})`;
  return models
    .filter((model) => !kind || model.kind === kind)
    .sort((a, b) => rank(a) - rank(b))
    .map((model) => [model.id, label(model)]);
}
