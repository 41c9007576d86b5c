// The menu of a job's downloads.

import { download } from "./api.js";
import { html, update } from "./dom.js";
import { endedAt, jobName } from "./progress.js";

const generates = (job) =>
  job.kind === "stages"
    ? job.stages.some((stage) => stage.op === "generate")
    : ["generation", "best_of_n"].includes(job.kind) && job.endpoint !== "/v1/systemone";

const CHOICES = [
  {
    label: "CSV for spreadsheets",
    query: { format: "csv", csv_for: "spreadsheets" },
    note: "Excel reads its accents. A text that starts with = + - or @ gets an apostrophe in front, so that it is not run as a formula.",
  },
  {
    label: "Exact CSV",
    query: { format: "csv", csv_for: "programs" },
    suffix: "-exact",
    note: "For programs. No cell is changed, so a spreadsheet may run one as a formula.",
  },
  { label: "Parquet", query: { format: "parquet" }, note: "A table that keeps its columns' types." },
  { label: "JSONL", query: { format: "jsonl" }, note: "One object on each line." },
  {
    label: "Conversations",
    query: { format: "jsonl", shape: "messages" },
    suffix: "-messages",
    note: "Each prompt with its answer, in JSONL for fine-tuning.",
    fits: generates,
  },
  {
    label: "Pairs",
    query: { format: "jsonl", pairs: true },
    suffix: "-pairs",
    note: "Each row's best answer against its worst, in JSONL.",
    fits: (job) => job.kind === "best_of_n",
  },
];

// `act` runs a download, and tells the user if it fails.
export function downloadMenu(act) {
  const merged = html("input", { type: "checkbox", checked: true });
  const choice = html("label.merged", merged, "The first run and all its retries, each row once");
  const [summary, items] = [html("summary.button", "Download"), html("div")];
  const node = html("details.menu", summary, html("div", choice, items));
  node.onkeydown = ({ key }) => void (key === "Escape" && (node.open = false));
  let preparing = 0;

  async function save(job, family, { query, suffix = "" }) {
    const whole = family.jobs.length > 0 && merged.checked;
    const source = whole ? family.jobs[0] : job;
    const name = `${jobName(source).replace(/(\.\w{2,7}){1,2}$/, "")}-results${suffix}.${query.format}`;
    const path = `jobs/${source.id}/export?${new URLSearchParams({ ...query, merged: whole })}`;
    [node.open, summary.textContent] = [false, "Preparing…"];
    preparing++;
    await act(() => download(path, name));
    if (!--preparing) summary.textContent = "Download";
  }

  function show(job, family) {
    choice.hidden = !family.jobs.length;
    const item = (each) =>
      html("button", { onclick: () => save(job, family, each) }, each.label, html("small", each.note));
    const running = [job, ...family.jobs].some((each) => !endedAt(each));
    update(
      items,
      CHOICES.filter(({ fits }) => !fits || fits(job)).map(item),
      running && html("small", "Rows are still running. A download has those that are finished."),
    );
  }

  return { node, show };
}
