// A trial inside the form: its first answers, its estimate, and the button that runs the whole job.

import { call, get } from "./api.js";
import { card, html, waiting } from "./dom.js";
import { count, plural } from "./format.js";
import { endedAt, progressBar, rowsDone } from "./progress.js";
import { estimateFigures, trialTable } from "./estimate.js";

// Options that change no answer. A trial calls no webhook, and leaves the output's folder free.
export function tried({ name, metadata, priority, completion_window, webhook_url, output_url, ...request }) {
  return request;
}

// Follows `job`, which was made to try `request`.
export function trialOf(job, request) {
  let answers;

  async function refresh() {
    if (answers !== undefined) return;
    job = await get(`jobs/${job.id}`);
    if (endedAt(job)) answers = rowsDone(job) > 0 && (await trialTable(job));
  }

  // Nobody waits for it any more. If this is lost, it only runs to its end.
  const cancel = () => endedAt(job) || call("POST", `jobs/${job.id}/cancel`).catch(() => {});

  function view(isCurrent) {
    const link = html("a.link", { href: `#/jobs/${job.id}` }, "All its results");
    if (answers === undefined) {
      const { total } = job.request_counts;
      const state = total ? `${count(rowsDone(job))} of ${plural(total, "row")}…` : "Reading the file…";
      const stop = html("button", { type: "button", onclick: cancel }, "Stop");
      return card(
        "Trial",
        link,
        html("div.row.apart", waiting(job.progress.notice ?? state), stop),
        progressBar(job),
      );
    }
    const { estimate, errors, request_counts: rows } = job;
    const fault = errors?.data[0]?.message ?? (job.status !== "completed" && `The trial was ${job.status}.`);
    const runs = estimate && rows.completed > 0;
    return card(
      "Trial",
      link,
      html("div.stack", fault && html("p.notice.bad", fault), answers),
      html("div.stack", runs && [html("h3", "The whole job, by this trial"), estimateFigures(job)]),
      html(
        "div",
        runs &&
          isCurrent &&
          html("button.primary", { value: "start" }, `Run all ${plural(estimate.rows, "row")}`),
        !isCurrent && html("p.notice.warn", "The options have changed since this trial."),
      ),
    );
  }

  return { request, refresh, cancel, view, job: () => job };
}
