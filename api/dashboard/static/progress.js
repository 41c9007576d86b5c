// A job's state, as both the list of jobs and a job's page show it.

import { badge, html } from "./dom.js";
import { count, plural, words } from "./format.js";

const TONES = {
  validating: "busy",
  in_progress: "busy",
  finalizing: "busy",
  cancelling: "warn",
  failed: "bad",
  expired: "warn",
};

export const endedAt = (job) => job.completed_at ?? job.failed_at ?? job.cancelled_at ?? job.expired_at;

export const rowsDone = (job) => job.request_counts.completed + job.request_counts.failed;

export const jobName = (job) => job.metadata?.name || job.id;

export const kindName = (job) =>
  (job.kind === "best_of_n" ? "Best of n" : words(job.kind)) + (job.dry_run ? ", dry run" : "");

export const isTrial = (job) => Boolean(job.limit || job.sample);

// Whether it has results, or may yet. A file that was refused part of the way keeps those that it has.
export const runs = (job) => !job.dry_run && (job.status !== "failed" || rowsDone(job) > 0);

// The API calls any job `completed` that came to its end. Only one that answered every row is green.
export function statusBadge(job) {
  const { completed, failed } = job.request_counts;
  if (job.progress.notice && job.status !== "finalizing") return badge("warn", "Waiting");
  if (job.status !== "completed") return badge(TONES[job.status] ?? "idle", words(job.status));
  const tone = completed ? "warn" : "bad";
  if (job.dry_run)
    return failed ? badge(tone, `Dry run, ${plural(failed, "bad row")}`) : badge("idle", "Dry run");
  if (!failed) return isTrial(job) ? badge("idle", "Trial") : badge("good", "Completed");
  if (!completed) return badge(tone, failed === 1 ? "Its row failed" : "All rows failed");
  return badge(tone, `${isTrial(job) ? "Trial" : "Ended"}, ${count(failed)} failed`);
}

export function progressBar(job) {
  const { total, completed, failed } = job.request_counts;
  const part = (tone, rows) => html(`div.${tone}`, { style: { width: `${(100 * rows) / (total || 1)}%` } });
  const attributes = {
    role: "progressbar",
    "aria-label": "Rows done",
    "aria-valuemax": total,
    "aria-valuenow": rowsDone(job),
  };
  const tone = job.dry_run || isTrial(job) ? "idle" : "good";
  return html("div.bar", attributes, part(endedAt(job) ? tone : "busy", completed), part("bad", failed));
}
