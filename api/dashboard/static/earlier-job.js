// The request that would make a job again, and what a retry changes of it.

import { Mistake } from "./fields.js";

// What a job shows under an option's name, but is not run again with.
const LEFT_OUT = ["kind", "stages", "input_file_id", "input_url", "limit", "sample", "dry_run"];
const USUAL_ENDPOINTS = ["/v1/chat/completions", "/v1/embeddings", "/v1/rewards"];
const DECISIONS = "/v1/systemone";

export const equal = (a, b) => JSON.stringify(a) === JSON.stringify(b);

// With its trial's seed, the whole job draws the answers that the trial showed.
export const seedOf = (job) =>
  (job.limit || job.sample) && job.usage.output_tokens ? { seed: job.seed } : {};

// The options `chunk`, `overlap` and `pool`, if the job's stages are those that they are short for.
function chunkingOf({ stages, model }) {
  const [split, embed, pool, ...rest] = stages;
  const fits =
    split.op === "split" &&
    equal([split.fields.column, split.fields.output], ["input", "chunk"]) &&
    embed?.op === "embed" &&
    equal([embed.model, embed.fields.template, embed.fields.output], [model, "{chunk}", "embedding"]) &&
    (pool?.op ?? "pool") === "pool" &&
    rest.length === 0;
  return fits && { chunk: split.fields.tokens, overlap: split.fields.overlap || null, pool: pool && true };
}

// `known` are the names of a job's options.
export function requestOf(job, known) {
  const request = Object.fromEntries(
    known.filter((name) => !LEFT_OUT.includes(name)).map((name) => [name, job[name]]),
  );
  const { name, ...metadata } = job.metadata ?? {};
  const { questions, ...params } = { ...job.params, ...seedOf(job) };
  Object.assign(request, {
    name,
    params,
    metadata: Object.keys(metadata).length ? metadata : null,
    questions: job.labels ? null : questions,
    priority: job.priority || null,
    skip_lines: job.skip_lines || null,
    completion_window: job.completion_window === "none" ? null : job.completion_window,
  });
  if (
    job.kind === "stages" ||
    USUAL_ENDPOINTS.includes(job.endpoint) ||
    (job.endpoint === DECISIONS && questions)
  )
    request.endpoint = null;
  if (job.kind === "stages") {
    const stages = job.stages.map(({ op, model, fields }) => ({ op, ...(model && { model }), ...fields }));
    // The job's other parameters have gone into its stages.
    Object.assign(
      request,
      chunkingOf(job) || { stages, model: null, params: "seed" in params ? { seed: params.seed } : {} },
    );
  }
  return Object.fromEntries(Object.entries(request).filter(([, value]) => value != null));
}

// The body of a retry whose form held `before` when it opened, and holds `now`.
export function changesOf(before, now) {
  const names = Object.keys({ ...before.params, ...now.params });
  const differing = names.filter((name) => !equal(before.params[name], now.params[name]));
  const changes = { params: Object.fromEntries(differing.map((name) => [name, now.params[name] ?? null])) };
  if (!equal([before.template, before.input_column], [now.template, now.input_column])) {
    if (!now.template && !now.input_column)
      throw new Mistake("A retry needs a prompt template or an input column in place of its job's.");
    Object.assign(changes, { template: now.template, input_column: now.input_column });
  }
  return equal(before.stages, now.stages) ? changes : { ...changes, stages: now.stages };
}
