// The first page: each model's workers and backlog, and the jobs.

import { get } from "./api.js";
import { badge, card, empty, html, list, table, update } from "./dom.js";
import { count, duration, moment, plural, short, words } from "./format.js";
import { jobName, kindName, progressBar, rowsDone, statusBadge } from "./progress.js";

const PAGE_SIZE = 25;

export function overviewPage(after) {
  const node = html("div.stack");
  async function refresh() {
    const [jobs, models, workers] = await Promise.all([
      get("jobs", { limit: PAGE_SIZE, after }),
      get("models"),
      get("workers"),
    ]);
    const live = workers.data.filter((worker) => worker.live);
    document.title = "batchyard";
    update(
      node,
      html(
        "div.columns.models",
        models.data.map((model) => modelCard(model, live, workers.backlog)),
      ),
      jobsCard(jobs, after, models.data[0]),
      live.length > 0 && workersCard(live),
    );
  }
  return { node, refresh };
}

function modelCard(model, live, backlog) {
  const workers = live.filter((worker) => worker.model === model.id);
  return html(
    "section.card",
    html("h2", model.id),
    html(
      "div.row",
      workers.length ? badge("good", plural(workers.length, "worker")) : badge("warn", "No live worker"),
      html("small", `${words(model.kind)} · ${model.dtype} · ${count(model.max_model_len)} tokens`),
    ),
    list("figures", [
      ["Backlog, rows", count(backlog.find((entry) => entry.model === model.id)?.rows ?? 0)],
      ["Tokens a second", short(workers.reduce((sum, worker) => sum + worker.stats.tokens_per_second, 0))],
    ]),
  );
}

function jobsCard(jobs, after, model) {
  const hint = model
    ? [
        "No jobs here yet. Start one with New job, or with ",
        html("code", `batchyard submit FILE --model ${model.id}`),
      ]
    : ["No model is served yet. Start a worker with ", html("code", "batchyard worker MODEL")];
  return card(
    "Jobs",
    null,
    jobs.data.length
      ? table("jobs", ["Job", "Status", "Progress", "Rate", "Time left", "Created"], jobs.data.map(jobCells))
      : empty(hint),
    (after || jobs.has_more) &&
      html(
        "div.row",
        after && html("a.button", { href: "#/" }, "Newest"),
        jobs.has_more && html("a.button", { href: `#/after/${jobs.last_id}` }, "Older"),
      ),
  );
}

function jobCells(job) {
  const { total, failed } = job.request_counts;
  const { rows_per_second: rate, seconds_left: left } = job.progress;
  return [
    [
      html("a", { href: `#/jobs/${job.id}` }, jobName(job)),
      html("small", `${kindName(job)} · ${job.model ?? "no model"}`),
    ],
    statusBadge(job),
    [
      progressBar(job),
      html(
        "small",
        `${count(rowsDone(job))} of ${plural(total, "row")}`,
        failed > 0 && html("span.bad", ` · ${count(failed)} failed`),
      ),
    ],
    rate ? `${short(rate)} rows/s` : null,
    left ? duration(left) : null,
    html("span.muted", moment(job.created_at)),
  ];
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
