// Deletes ended jobs, once the user has agreed.

import { call } from "./api.js";
import { plural } from "./format.js";
import { jobName } from "./progress.js";

// Returns whether the user agreed.
export async function deleteJobs(jobs) {
  const what =
    jobs.length === 1 ? `“${jobName(jobs[0])}” with its` : `${plural(jobs.length, "job")} with their`;
  if (!confirm(`Delete ${what} rows and results? This cannot be undone.`)) return false;
  for (const job of jobs) {
    await call("DELETE", `jobs/${job.id}`).catch((error) => {
      if (error.status !== 404) throw error;
    });
  }
  return true;
}
