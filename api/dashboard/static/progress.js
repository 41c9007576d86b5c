// A job's state, as both the list of jobs and a job's page show it.

import { badge, html } from "./dom.js";
import { words } from "./format.js";

const TONES = {
  validating: "busy",
  in_progress: "busy",
  finalizing: "busy",
  cancelling: "warn",
  completed: "good",
  failed: "bad",
  expired: "warn",
};

export const endedAt = (job) => job.completed_at ?? job.failed_at ?? job.cancelled_at ?? job.expired_at;

export const rowsDone = (job) => job.request_counts.completed + job.request_counts.failed;

export const jobName = (job) => job.metadata?.name || job.id;

export const kindName = (job) =>
  (job.kind === "best_of_n" ? "Best of n" : words(job.kind)) + (job.dry_run ? ", dry run" : "");

export const statusBadge = (job) =>
  job.progress.notice && job.status !== "finalizing"
    ? badge("warn", "Waiting")
    : badge(TONES[job.status] ?? "idle", words(job.status));

export function progressBar(job) {
  const { total, completed, failed } = job.request_counts;
  const part = (tone, rows) => html(`div.${tone}`, { style: { width: `${(100 * rows) / (total || 1)}%` } });
  const attributes = {
    role: "progressbar",
    "aria-label": "Rows done",
    "aria-valuemax": total,
    "aria-valuenow": rowsDone(job),
  };
  return html("div.bar", attributes, part(endedAt(job) ? "good" : "busy", completed), part("bad", failed));
}
