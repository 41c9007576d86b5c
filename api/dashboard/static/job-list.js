// The list of jobs: its search, its filters, its pages, and deleting from it. The address keeps the view.

import { get } from "./api.js";
import { deleteJobs } from "./deleting.js";
import { empty, html, table, update } from "./dom.js";
import { choice } from "./fields.js";
import { count, duration, moment, plural, short, words } from "./format.js";
import { endedAt, jobName, kindName, progressBar, rowsDone, statusBadge } from "./progress.js";

const PAGE_SIZE = 25;
const PAUSE_MILLISECONDS = 200;
const STATUSES = [
  "in_progress",
  "completed",
  "failed",
  "cancelled",
  "expired",
  "validating",
  "finalizing",
  "cancelling",
];
const HEADERS = ["Job", "Status", "Progress", "Rate", "Time left", "Created"];
const WITH_FAILURES = "with_failures";

const addressOf = (view) => `#/?${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;

export function jobList(firstAfter) {
  const given = new URLSearchParams(location.hash.replace(/^[^?]*/, ""));
  const search = html("input", {
    type: "search",
    placeholder: "Search by name or id",
    "aria-label": "Search",
  });
  const statuses = [
    ["", "Any status"],
    [WITH_FAILURES, "With any failure"],
    ...STATUSES.map((each) => [each, words(each)]),
  ];
  const [status, model] = [
    choice("status", "Status", statuses),
    choice("model", "Model", [["", "Any model"]]),
  ];
  const [body, problem] = [html("div.stack.close"), html("p.notice.bad", { role: "alert", hidden: true })];
  const remove = html("button.bad", { onclick: deleteSelected, hidden: true });
  const all = html("input", { type: "checkbox", "aria-label": "Select all" });
  const filters = html("div.row.finding", { oninput }, search, status.node, model.node);
  const node = html(
    "section.card",
    html("div.row.apart", html("div.row.list-title", html("h2", "Jobs"), remove), filters),
    problem,
    body,
  );
  const selected = new Set();
  let [after, jobs, models, asked, timer] = [firstAfter ?? given.get("after"), [], [], 0];

  search.value = given.get("search");
  status.write(
    STATUSES.includes(given.get("status")) || given.get("status") === WITH_FAILURES
      ? given.get("status")
      : null,
  );
  model.write(given.get("model"));

  const view = () => ({
    search: search.value.trim() || undefined,
    status: status.read(),
    model: model.read(),
  });

  function oninput() {
    after = null;
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!node.isConnected) return;
      history.replaceState(history.state, "", addressOf(view()));
      load().catch(() => {}); // the next refresh tells of it
    }, PAUSE_MILLISECONDS);
  }

  async function load() {
    const [mine, query] = [++asked, view()];
    const failures = query.status === WITH_FAILURES && { status: null, has_failures: true };
    const page = await get("jobs", { ...query, ...failures, limit: PAGE_SIZE, after });
    if (mine !== asked) return;
    jobs = page.data;
    const isNarrowed = Object.values(query).some(Boolean);
    update(
      body,
      jobs.length
        ? table("jobs", [all, ...HEADERS], jobs.map(jobCells))
        : empty(hint(isNarrowed, after, models[0])),
      html(
        "div.row",
        after && html("a.button", { href: addressOf(query) }, "Newest"),
        page.has_more && html("a.button", { href: addressOf({ ...query, after: page.last_id }) }, "Older"),
      ),
    );
    showSelection();
  }

  const chosen = () => jobs.filter(({ id }) => selected.has(id));

  function showSelection() {
    const [boxes, { length }] = [body.querySelectorAll("td input"), chosen()];
    for (const box of boxes) box.checked = selected.has(box.value);
    Object.assign(all, { checked: length > 0 && length === boxes.length, disabled: !boxes.length });
    Object.assign(remove, { hidden: !length, textContent: `Delete ${plural(length, "job")}` });
  }

  body.onchange = ({ target }) => {
    for (const box of target === all ? body.querySelectorAll("td input") : [target])
      selected[target.checked ? "add" : "delete"](box.value);
    showSelection();
  };

  async function deleteSelected() {
    [remove.disabled, problem.hidden] = [true, true];
    try {
      await deleteJobs(chosen());
      await load();
    } catch (error) {
      Object.assign(problem, { hidden: false, textContent: error.message });
    }
    remove.disabled = false;
  }

  function refresh(served) {
    models = served;
    model.offer([["", "Any model"], ...models.map(({ id }) => [id, id])]);
    return load();
  }

  return { node, refresh };
}

function hint(isNarrowed, after, model) {
  if (isNarrowed || after) return ["No job matches. ", html("a.link", { href: "#/" }, "All jobs")];
  return model
    ? [
        "No jobs here yet. Start one with New job, or with ",
        html("code", `batchyard submit FILE --model ${model.id}`),
      ]
    : ["No model is served yet. Start a worker with ", html("code", "batchyard worker MODEL")];
}

function jobCells(job) {
  const { total, failed } = job.request_counts;
  const { rows_per_second: rate, seconds_left: left } = job.progress;
  return [
    endedAt(job) &&
      html("input", { type: "checkbox", value: job.id, "aria-label": `Select ${jobName(job)}` }),
    [
      html("a", { href: `#/jobs/${job.id}` }, jobName(job)),
      html(
        "small",
        [kindName(job), job.model ?? "no model", job.retry_of && "retry"].filter(Boolean).join(" · "),
      ),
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
