// What went wrong in a job, and the retries that mend it.

import { card, html, table } from "./dom.js";
import { count, moment, plural } from "./format.js";
import { endedAt, jobName, runs, statusBadge } from "./progress.js";
import { addressOf } from "./view.js";

const CUT_CODES = /^answer_cut$|input_truncated$/;

const cause = (message, code) => [html("div.text", message), code && html("small", html("code", code))];
const rowsLink = (job, view, text = "Show rows") => html("a.link", { href: addressOf(job.id, view) }, text);

export function inputCard(job) {
  const found = job.errors?.data ?? [];
  const unlisted = job.dry_run ? job.request_counts.failed - found.length : 0;
  const cells = ({ line, message, code }) => [line ? count(line) : null, cause(message, code)];
  return (
    found.length > 0 &&
    card(
      job.finalizing_at && !job.dry_run ? "Why it failed" : "Problems in the input",
      unlisted > 0 && `and ${plural(unlisted, "more bad row")}`,
      html("div.long", table("problems", ["Line", "Cause"], found.map(cells))),
    )
  );
}

// `errors` is the API's reply, with the `failed` count that the job had when it was asked for.
export function causesCard(job, { data, other_causes: others, failed }) {
  const cells = (group) => [
    html("span.bad", count(group.count)),
    cause(group.message, group.code),
    rowsLink(job, { show: "failed", like: group.index }),
  ];
  const lines = data.map(cells);
  if (others) {
    const rest = Math.max(failed - data.reduce((sum, group) => sum + group.count, 0), others);
    const link = rowsLink(job, { show: "failed" }, "Show all failed");
    lines.push([
      html("span.bad", count(rest)),
      `${plural(others, "other cause")}, each rarer or as rare`,
      link,
    ]);
  }
  const note = plural(data.length + others, "cause");
  return (
    data.length > 0 &&
    card("Errors by cause", note, html("div.long", table("problems", ["Rows", "First of them", ""], lines)))
  );
}

export function warningsCard(job) {
  const cells = ({ count: rows, first_line: line, message, code }) => [
    count(rows),
    cause((line ? `line ${count(line)}: ` : "") + message, code),
    runs(job) && CUT_CODES.test(code) && rowsLink(job, { show: "cut" }),
  ];
  return (
    job.warnings.length > 0 &&
    card("Warnings", null, table("problems", ["Rows", "First of them", ""], job.warnings.map(cells)))
  );
}

const unread = (job) => job.warnings.some(({ code }) => code === "input_not_read");
const rowsLeft = ({ request_counts: rows }) => rows.total - rows.completed;

function canRetry(job) {
  if (job.dry_run || !endedAt(job)) return false;
  const refused = job.status === "failed" && !job.finalizing_at;
  const interrupted = job.errors?.data.every(({ code }) => code === "coordinator_crashed");
  return (!refused || interrupted) && (rowsLeft(job) > 0 || unread(job));
}

// It goes on from the job of the family that has the least left, so that no mended row runs again.
export function retryLink(job, family) {
  const jobs = family.jobs.length ? family.jobs : [job];
  const finished = (each) => each.status === "completed" && !each.request_counts.failed;
  if (jobs.some((each) => !endedAt(each) || finished(each))) return null;
  const [from] = jobs
    .filter(canRetry)
    .toSorted((a, b) => unread(a) - unread(b) || rowsLeft(a) - rowsLeft(b) || b.created_at - a.created_at);
  const label = from && (unread(from) ? "Retry the rest" : `Retry ${plural(rowsLeft(from), "row")}`);
  return from && html("a.button.primary", { href: `#/retry/${from.id}` }, label);
}

export function familyCard(job, family) {
  if (!family.jobs.length) return null;
  const cells = (each, place) => {
    const name = place ? `Retry ${place}` : "First run";
    return [
      each.id === job.id
        ? [html("strong", name), html("span.muted", " (this page)")]
        : html("a.link", { href: addressOf(each.id), title: jobName(each) }, name),
      statusBadge(each),
      `${count(each.request_counts.completed)} of ${count(each.request_counts.total)}`,
      moment(each.created_at),
    ];
  };
  const [first] = family.jobs;
  const answered = first.request_counts.completed + family.mended;
  const note = `Together they have answered ${unread(first) ? plural(answered, "row") : `${count(answered)} of ${plural(first.request_counts.total, "row")}`}`;
  return card(
    "Retries",
    note,
    table("family", ["Job", "Status", "Rows answered", "Started"], family.jobs.map(cells)),
  );
}
