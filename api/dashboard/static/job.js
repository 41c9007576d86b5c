// A job's page.

import { call, download, get } from "./api.js";
import { lineChart } from "./charts.js";
import { badge, card, empty, html, list, table, update } from "./dom.js";
import { count, duration, moment, plural, short, words } from "./format.js";
import { endedAt, jobName, kindName, progressBar, rowsDone, statusBadge } from "./progress.js";
import { resultFeed } from "./results.js";

const CHART_STEPS = 30;
const DELIVERY_TONES = { delivered: "good", pending: "warn", failed: "bad" };

export function jobPage(id) {
  const node = html("div.stack");
  const feed = resultFeed(id);
  let [errors, points, seenDone, seenFailed, refusal] = [[], [], 0, 0, null];

  // A button's refusal stays on the page until the next click.
  const button = (style, label, act) =>
    html(
      `button${style}`,
      {
        onclick: async ({ target }) => {
          target.disabled = true;
          refusal = await act().then(
            () => null,
            (error) => error.message,
          );
          target.disabled = false;
        },
      },
      label,
    );

  async function refresh() {
    const [job, deliveries] = await Promise.all([
      get(`jobs/${id}`),
      get("webhook_deliveries", { job_id: id }),
    ]);
    const done = job.dry_run ? 0 : rowsDone(job);
    if (done > 0 && job.request_counts.failed > seenFailed) errors = (await get(`jobs/${id}/errors`)).data;
    if (done > seenDone) points = (await get(`jobs/${id}/throughput`)).data;
    [seenDone, seenFailed] = [done, job.request_counts.failed];
    await feed.readMore(job, done);
    const runs = !job.dry_run && (job.status !== "failed" || job.finalizing_at !== null);
    document.title = `${jobName(job)} · batchyard`;
    update(
      node,
      html("div.row.apart", heading(job), actions(job, runs, button)),
      html(
        "div.stack",
        [refusal, job.progress.notice].map((text) => text && html("p.notice.warn", { role: "alert" }, text)),
      ),
      html("section.card", figures(job), progressBar(job)),
      html("div", runs && job.kind === "stages" && stagesCard(job)),
      html("div.columns", runs && [throughputCard(points), feed.histogramCard(job)]),
      html("div", errorsCard(job, errors)),
      html("div", warningsCard(job.warnings)),
      html("div", runs && feed.tableCard(!endedAt(job))),
      html("div.columns", provenanceCard(job), deliveriesCard(job, deliveries.data, button)),
    );
  }
  return { node, refresh };
}

const heading = (job) =>
  html(
    "div",
    html("div.row", html("h1", jobName(job)), statusBadge(job)),
    html("p.muted", `${kindName(job)} · ${job.model ?? "no model"} · ${moment(job.created_at)}`),
  );

function actions(job, runs, button) {
  const cancel = async () =>
    confirm("Cancel this job? Its finished rows stay.") && call("POST", `jobs/${job.id}/cancel`);
  const retry = async () => (location.hash = `#/jobs/${(await call("POST", `jobs/${job.id}/retry`)).id}`);
  const save = (label, format, query = "") =>
    button("", `↓ ${label}`, () =>
      download(`jobs/${job.id}/export?format=${format}${query}`, `${job.id}.${format}`),
    );
  const left = job.request_counts.total - job.request_counts.completed;
  return html(
    "div.row",
    runs &&
      rowsDone(job) > 0 && [
        save("JSONL", "jsonl"),
        save("CSV", "csv"),
        save("Parquet", "parquet"),
        job.kind === "best_of_n" && save("Pairs", "jsonl", "&pairs=true"),
      ],
    endedAt(job)
      ? runs && left > 0 && button("", `Retry ${plural(left, "row")}`, retry)
      : button(".bad", "Cancel", cancel),
  );
}

function figures(job) {
  const { request_counts: rows, progress, usage } = job;
  const [ended, cached] = [endedAt(job), usage.input_tokens_details.cached_tokens];
  return list("figures", [
    [`Rows, of ${count(rows.total)}`, count(rowsDone(job))],
    ["Failed", html(rows.failed ? "span.bad" : "span", count(rows.failed))],
    ["Rows a second", progress.rows_per_second ? short(progress.rows_per_second) : "–"],
    ended
      ? ["Took", duration(ended - job.created_at)]
      : ["Time left", progress.seconds_left ? duration(progress.seconds_left) : "–"],
    ["Tokens in", short(usage.input_tokens)],
    ["From cache", cached ? `${Math.round((100 * cached) / usage.input_tokens)}%` : null],
    ["Tokens out", usage.output_tokens ? short(usage.output_tokens) : null],
  ]);
}

function stagesCard(job) {
  const cells = (stage, place) => [
    `${place + 1} ${stage.op}`,
    stage.provenance && [stage.model, html("small", `${stage.provenance.dtype} · ${stage.provenance.revision}`)],
    ...[stage.records_in, stage.records_out, stage.dropped].map(count),
    html(stage.failed ? "span.bad" : "span", count(stage.failed)),
    short(stage.usage.total_tokens),
  ];
  const headers = ["Stage", "Model", "Records in", "Out", "Dropped", "Failed rows", "Tokens"];
  return card("Stages", null, table("stages", headers, job.stages.map(cells)));
}

// The API gives running totals at uneven times. The chart wants a rate for each of some even steps.
function throughputCard(points) {
  const title = "Rows a second";
  if (!points.length) return card(title, null, empty("No results yet."));
  const [start, seconds] = [points[0].time, Math.max(points.at(-1).time - points[0].time, 1)];
  const steps = Math.ceil(Math.min(CHART_STEPS, points.length / 4, seconds));
  const rowsBy = (step) => {
    const time = start + (seconds * step) / steps;
    const next = points.findIndex((point) => point.time > time);
    if (next < 0) return points.at(-1).rows;
    const [a, b] = [points[next - 1], points[next]];
    return a.rows + ((b.rows - a.rows) * (time - a.time)) / (b.time - a.time);
  };
  const rates = Array.from(
    { length: steps },
    (_, step) => ((rowsBy(step + 1) - rowsBy(step)) * steps) / seconds,
  );
  return card(title, null, lineChart(title, rates, [0, seconds / 2, seconds].map(duration)));
}

function errorsCard(job, groups) {
  const cause = ({ message, code }) => [message, code && html("small", html("code", code))];
  if (job.errors?.data.length) {
    const cells = (error) => [error.line ? count(error.line) : null, cause(error)];
    return card(
      "Problems in the input",
      null,
      table("errors", ["Line", "Cause"], job.errors.data.map(cells)),
    );
  }
  const cells = (group) => [html("span.bad", count(group.count)), cause(group)];
  return (
    groups.length > 0 &&
    card("Errors by cause", null, table("errors", ["Rows", "First of them"], groups.map(cells)))
  );
}

function warningsCard(warnings) {
  const cells = (warning) => [
    count(warning.count),
    [
      (warning.first_line ? `line ${count(warning.first_line)}: ` : "") + warning.message,
      html("small", html("code", warning.code)),
    ],
  ];
  return (
    warnings.length > 0 &&
    card("Warnings", null, table("errors", ["Rows", "First of them"], warnings.map(cells)))
  );
}

function provenanceCard(job) {
  const code = (value) => (value ? html("code", value) : null);
  const fields = (values) =>
    code(
      Object.entries(values)
        .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
        .join(" "),
    );
  const model = (label, made) =>
    made
      ? [
          [label, `${made.model} · ${made.quantize ?? made.dtype} · ${made.backend} back end`],
          ["Revision", code(made.revision)],
          ["Chat template", code(made.template_hash)],
          ["Model's defaults", fields(made.defaults)],
        ]
      : [];
  return card(
    "Provenance",
    null,
    list("facts", [
      ["Job", code(job.id)],
      ["Retry of", job.retry_of && html("a", { href: `#/jobs/${job.retry_of}` }, code(job.retry_of))],
      ...model("Model", job.provenance),
      ...model("Reward model", job.reward_provenance),
      ["Endpoint", code(job.endpoint)],
      ["Parameters", fields(job.params)],
      ["Input column", job.input_column],
      ["Template", job.template],
      ["System message", job.system],
      ["Seed", code(String(job.seed))],
      ["Priority", job.priority || null],
      ["Expires", job.expires_at && moment(job.expires_at)],
      ["Metadata", fields(job.metadata ?? {})],
    ]),
  );
}

function deliveriesCard(job, deliveries, button) {
  const cells = ({ id, url, event_type, status, attempts, next_attempt_at }) => {
    const last = attempts.at(-1);
    const notes = [
      event_type,
      plural(attempts.length, "attempt"),
      last && (last.error ?? `HTTP ${last.status_code}`),
    ];
    if (next_attempt_at) notes.push(`next at ${moment(next_attempt_at)}`);
    return [
      [url, html("small", notes.filter(Boolean).join(" · "))],
      badge(DELIVERY_TONES[status], words(status)),
      button("", "Replay", () => call("POST", `webhook_deliveries/${id}/replay`)),
    ];
  };
  const title = "Webhook deliveries";
  if (deliveries.length)
    return card(title, null, table("deliveries", ["Receiver", "Status", ""], deliveries.map(cells)));
  return job.webhook_url && card(title, null, empty(`${job.webhook_url} is called when the job ends.`));
}
