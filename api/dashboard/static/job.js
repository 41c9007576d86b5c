// A job's page.

import { call, get } from "./api.js";
import { deleteJobs } from "./deleting.js";
import { card, html, list, update } from "./dom.js";
import { downloadMenu } from "./downloads.js";
import { estimateFigures } from "./estimate.js";
import { count, duration, moment, plural, short } from "./format.js";
import { glanceCards, stagesCard, throughputCard } from "./glance.js";
import { causesCard, familyCard, inputCard, retryLink, warningsCard } from "./mending.js";
import { endedAt, jobName, kindName, progressBar, rowsDone, runs, statusBadge } from "./progress.js";
import { deliveriesCard, provenanceCard } from "./provenance.js";
import { resultsTable } from "./results.js";
import { addressOf, viewIn } from "./view.js";

const SUMMARY_MILLISECONDS = 300; // that the page waits for its summaries, lest they push the table down later
const REST_FACTOR = 20; // a summary of a running job is read again only after so many times what it took

export function jobPage(id) {
  const [results, menu] = [resultsTable(id), downloadMenu(act)];
  const [title, actions] = [html("div"), html("div.row")];
  const [above, below] = [html("div.stack"), html("div.columns")];
  const node = html(
    "div.stack.job",
    { onclick },
    html("div.row.apart", title, html("div.row", menu.node, actions)),
    above,
    results.node,
    below,
  );
  const summaries = {
    glance: summary(`dashboard/jobs/${id}/glance`, "completed", draw),
    errors: summary(`jobs/${id}/errors`, "failed", draw),
  };
  let [job, deliveries, family, points, pointsKey, refusal] = [null, [], null, [], 0, null];

  // A link to other rows of this job changes the table, and not the page.
  function onclick(event) {
    if (!menu.node.contains(event.target)) menu.node.open = false;
    const address = event.target.closest("a")?.hash;
    if (address?.split("?")[0] !== addressOf(id) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    results.go(viewIn(address));
  }

  // A refusal stays on the page until the next action.
  async function act(action) {
    refusal = await action().then(
      () => null,
      (error) => error.message,
    );
    draw();
  }

  // The second click of a double click is passed over, however soon the first one's work has ended.
  const button = (style, label, action) =>
    html(
      `button${style}`,
      {
        onclick: async ({ target, detail }) => {
          if (detail > 1) return;
          target.disabled = true;
          await act(action);
          target.disabled = false;
        },
      },
      label,
    );

  async function refresh() {
    [job, { data: deliveries }, family] = await Promise.all([
      get(`jobs/${id}`),
      get("webhook_deliveries", { job_id: id }),
      get(`dashboard/jobs/${id}/family`),
    ]);
    if (runs(job)) {
      const summed = Promise.all(Object.values(summaries).map((each) => each.follow(job)));
      const soon = new Promise((resolve) => setTimeout(resolve, SUMMARY_MILLISECONDS));
      await Promise.all([results.follow(job, family.mended), readPoints(), Promise.race([summed, soon])]);
    }
    draw();
    for (const each of Object.values(summaries)) each.check();
  }

  async function readPoints() {
    const done = rowsDone(job);
    if (done !== pointsKey) [points, pointsKey] = [(await get(`jobs/${id}/throughput`)).data, done];
  }

  function draw() {
    const [glance, errors] = [summaries.glance.value, summaries.errors.value];
    if (location.hash.startsWith(addressOf(id))) document.title = `${jobName(job)} · batchyard`;
    update(title, heading(job));
    update(actions, buttons(job, family, button));
    menu.node.hidden =
      !runs(job) || !(rowsDone(job) || (endedAt(job) && job.request_counts.total) || family.jobs.length);
    menu.show(job, family);
    results.node.hidden = !runs(job);
    results.annotate(glance, errors?.data ?? []);
    const notices = [refusal, job.progress.notice].map(
      (text) => text && html("p.notice.warn", { role: "alert" }, text),
    );
    const slots = [
      [notices, dryRunNotice(job)],
      html("section.card", figures(job), progressBar(job)),
      estimateCard(job),
      inputCard(job),
      errors && causesCard(job, errors),
      familyCard(job, family),
      warningsCard(job),
      runs(job) && stagesCard(job),
    ];
    update(
      above,
      slots.map((slot) => html("div.stack", slot)),
      html("div.charts", glance && glanceCards(job, glance), !endedAt(job) && throughputCard(points)),
    );
    update(
      below,
      provenanceCard(job),
      deliveriesCard(job, deliveries, button),
      endedAt(job) && throughputCard(points),
    );
  }

  return { node, refresh };
}

// What takes longer the more rows there are. It is read beside the rest of the page.
// Its value also has the job's count named `counted`, as that was when it was asked for.
function summary(path, counted, onRead) {
  let [busy, restUntil, failure] = [false, 0, null];
  const self = { value: null, follow, check };

  async function follow(job) {
    const [size, began] = [job.request_counts[counted], performance.now()];
    if (busy || size === (self.value?.[counted] ?? 0) || (began < restUntil && !endedAt(job))) return;
    busy = true;
    try {
      [self.value, failure] = [{ [counted]: size, ...(await get(path)) }, null];
      restUntil = began + (performance.now() - began) * REST_FACTOR;
      onRead();
    } catch (error) {
      failure = error;
    }
    busy = false;
  }

  function check() {
    if (failure) throw failure;
  }
  return self;
}

const heading = (job) => [
  html("div.row", html("h1", jobName(job)), statusBadge(job)),
  html(
    "p.muted",
    [kindName(job), job.retry_of && "retry", job.model ?? "no model", moment(job.created_at)]
      .filter(Boolean)
      .join(" · "),
  ),
];

function buttons(job, family, button) {
  const cancel = async () =>
    confirm("Cancel this job? Its finished rows stay.") && call("POST", `jobs/${job.id}/cancel`);
  const remove = async () =>
    (await deleteJobs([job])) && location.hash.startsWith(addressOf(job.id)) && (location.hash = "#/");
  if (!endedAt(job)) return button(".bad", "Cancel", cancel);
  return [
    runs(job) && retryLink(job, family),
    html("a.button", { href: `#/again/${job.id}` }, "Run again"),
    button(".bad", "Delete", remove),
  ];
}

const dryRunNotice = (job) =>
  job.dry_run &&
  html(
    "p.notice.idle",
    "This is a dry run: the rows are checked, but no model runs, so it has no results. ",
    endedAt(job) && html("a.link", { href: `#/again/${job.id}` }, "Run it"),
  );

const estimateCard = (job) =>
  job.estimate &&
  card(
    "Estimate for the whole job",
    `from a trial of ${job.limit ? "the first " : ""}${plural(job.request_counts.total, job.limit ? "row" : "random row")}`,
    estimateFigures(job),
    html(
      "div",
      html("a.button.primary", { href: `#/again/${job.id}` }, `Run all ${plural(job.estimate.rows, "row")}`),
    ),
  );

function figures(job) {
  const { request_counts: rows, progress, usage } = job;
  const [ended, cached] = [endedAt(job), usage.input_tokens_details.cached_tokens];
  return list("figures", [
    [
      `${job.dry_run ? "Fit to run" : "Answered"}${rows.total ? `, of ${count(rows.total)}` : ""}`,
      count(rows.completed),
    ],
    [job.dry_run ? "Bad rows" : "Failed", html(rows.failed ? "span.bad" : "span", count(rows.failed))],
    ["Not run", ended && rows.total > rowsDone(job) ? count(rows.total - rowsDone(job)) : null],
    ["Rows a second", job.dry_run ? null : progress.rows_per_second ? short(progress.rows_per_second) : "–"],
    ended
      ? ["Took", duration(ended - job.created_at)]
      : ["Time left", progress.seconds_left ? duration(progress.seconds_left) : "–"],
    ["Tokens in", short(usage.input_tokens)],
    ["From cache", cached ? `${Math.round((100 * cached) / usage.input_tokens)}%` : null],
    ["Tokens out", usage.output_tokens ? short(usage.output_tokens) : null],
  ]);
}
