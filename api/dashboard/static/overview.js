// The first page: each model's workers and backlog, and the jobs.

import { get } from "./api.js";
import { badge, card, html, list, table, update } from "./dom.js";
import { count, moment, short, words } from "./format.js";
import { jobList } from "./job-list.js";
import { modelState } from "./models.js";

const MODELS_ON_TOP = 3; // more would push the jobs out of sight

export function overviewPage(after) {
  const [top, jobs, bottom] = [html("div.columns.models"), jobList(after), html("div.stack.last")];
  async function refresh() {
    const [models, workers] = await Promise.all([get("models"), get("workers")]);
    const live = workers.data.filter((worker) => worker.live);
    await jobs.refresh(models.data);
    const cards = models.data
      .toSorted((a, b) => !a.live_workers - !b.live_workers)
      .map((model) => modelCard(model, live, workers.backlog));
    update(top, cards.slice(0, MODELS_ON_TOP));
    update(
      bottom,
      html("div.columns.models", cards.slice(MODELS_ON_TOP)),
      live.length > 0 && workersCard(live),
    );
  }
  return { node: html("div.stack", top, jobs.node, bottom), refresh };
}

function modelCard(model, live, backlog) {
  const workers = live.filter((worker) => worker.model === model.id);
  const speed = workers.reduce((sum, worker) => sum + worker.stats.tokens_per_second, 0);
  return html(
    "section.card",
    html("h2", model.id),
    html(
      "div.row",
      badge(...modelState(model)),
      html("small", `${words(model.kind)} · ${model.dtype} · ${count(model.max_model_len)} tokens`),
    ),
    model.base && html("small", `An adapter of ${model.base}`),
    model.load_error && html("p.notice.bad", model.load_error),
    list("figures", [
      ["Backlog, rows", count(backlog.find((entry) => entry.model === model.id)?.rows ?? 0)],
      ["Tokens a second", model.base ? null : short(speed)],
    ]),
  );
}

function workersCard(live) {
  const cells = ({ model, host, pid, stats, created_at }) => [
    [model, html("small", `${host} · process ${pid}`)],
    `${count(stats.running)} of ${count(stats.capacity)}`,
    count(stats.waiting),
    short(stats.tokens_per_second),
    html("span.muted", moment(created_at)),
  ];
  return card(
    "Workers",
    null,
    table("workers", ["Worker", "In the batch", "Waiting", "Tokens/s", "Started"], live.map(cells)),
  );
}
