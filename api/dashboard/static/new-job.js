// The form that starts a job: a new one, an earlier one again, or the retry of its failed rows.

import { Refusal, get, schemas } from "./api.js";
import { html, update, waiting } from "./dom.js";
import { changesOf, equal, requestOf, seedOf } from "./earlier-job.js";
import { Mistake, field, folded, readAll, side, writeAll } from "./fields.js";
import { firstRows } from "./first-rows.js";
import { count, plural } from "./format.js";
import { jobOptions } from "./job-options.js";
import { tell } from "./news.js";
import { endedAt, jobName } from "./progress.js";
import { AlreadyStarted, randomId, starter } from "./starting.js";
import { trialOf, tried } from "./trial.js";
import { uploads } from "./uploads.js";

const TITLES = { new: "New job", again: "Run again", retry: "Retry" };
const drafts = new Map(); // by address, so that Back finds a form as it was left
let starting = 0;

addEventListener("beforeunload", (event) => starting && event.preventDefault());

// `mode` is new, or else again or retry, with the id of the earlier job.
export function newJobPage(mode, id) {
  if (drafts.has(location.hash)) return drafts.get(location.hash);
  const address = `${location.hash.split("?")[0]}?${randomId()}`;
  history.replaceState(history.state, "", address);
  const node = html("div");
  let form;

  async function refresh() {
    document.title = `${TITLES[mode]} · batchyard`;
    const [models, known, earlier] = await Promise.all([
      get("models"),
      schemas(),
      id && !form && get(`jobs/${id}`),
    ]);
    if (!form) {
      const made = jobForm(mode, earlier, known, address);
      await made.fill(models.data);
      node.replaceChildren((form = made).node);
    }
    await form.refresh(models.data);
  }

  drafts.set(address, { node, refresh, leave: () => form?.leave() });
  return drafts.get(address);
}

const jobLink = (id, text) => html("a.link", { href: `#/jobs/${id}` }, text);

// A mistake in the rows may end further down, where the form has not looked.
class FailingRows extends Mistake {
  constructor({ data, has_more }) {
    const rows = has_more ? `The first ${plural(data.length, "row")}` : "Every row";
    super(`${rows} would fail. Line ${count(data[0].line)}: ${data[0].error}`);
    this.mayBeWrong = has_more;
  }
}

function heading(mode, job) {
  const link = job && jobLink(job.id, jobName(job));
  const again = html("a.link", { href: `#/again/${job?.id}` }, "run the whole job again");
  const notes = {
    again: ["A new job, with the options of ", link, "."],
    retry: [
      "Runs the failed and unfinished rows of ",
      link,
      ". For another model or other options, ",
      again,
      ".",
    ],
  };
  return html("div", html("h1", TITLES[mode]), job && html("p.muted", notes[mode]));
}

function jobForm(mode, earlier, known, address) {
  const isRetry = mode === "retry";
  const path = isRetry ? `jobs/${earlier.id}/retry` : "jobs";
  const options = jobOptions(known, isRetry);
  const files = uploads(changed);
  const fileOptions = {
    column_names: field("names", "column_names", "Column names", {
      rows: 1,
      hint: "For a table that has no header.",
    }),
    skip_lines: field("number", "skip_lines", "Skip lines", {
      placeholder: "0",
      hint: "Such as a table's title.",
    }),
    sheet: field("word", "sheet", "Sheet", { hint: "Of a workbook, if it is not the first." }),
  };
  const fileDetails = folded("How to read it", side(...Object.values(fileOptions)));
  const sample = field("number", "sample", "Rows in the trial", {
    value: 20,
    "aria-label": "Rows in the trial",
  });
  const starters = { start: starter(), sample: starter(), dry_run: starter() };
  let [before, trial, served, fault] = [];

  const typed = () =>
    isRetry ? changesOf(before, options.read()) : { ...readAll(fileOptions), ...options.read() };
  const rows = firstRows({
    path: `dashboard/${path}/preview`,
    reading: () =>
      isRetry ? {} : files.chosen().input && { ...files.chosen().input, ...readAll(fileOptions) },
    running: () => tried({ ...typed(), ...files.chosen().input }),
    columns: options.columns,
    recover: files.recover,
  });

  const left = earlier && earlier.request_counts.total - earlier.request_counts.completed;
  const retry = left > 0 ? `Retry ${plural(left, "row")}` : "Retry"; // its file may not have been counted
  const [problem, status, trialCard] = [html("div"), html("div"), html("div")];
  const buttons = html(
    "fieldset.stack",
    html(
      "div.row.actions",
      html("button.primary", { value: "start" }, isRetry ? retry : "Start job"),
      !isRetry && [
        html(
          "span.row.close",
          html("button", { value: "sample" }, "Try it first"),
          "on",
          sample.control,
          "random rows",
        ),
        html(
          "button",
          { value: "dry_run", title: "Checks every row and counts its tokens, but runs none" },
          "Dry run",
        ),
      ],
      status,
    ),
    problem,
    trialCard,
  );
  const node = html(
    "form.stack",
    { onsubmit, oninput: changed, onkeydown },
    heading(mode, earlier),
    html(
      "section.card",
      isRetry ? html("h2", "Its first rows") : files.node,
      rows.table,
      !isRetry && fileDetails,
    ),
    html("div.beside", html("section.card", options.node), rows.promptCard),
    buttons,
  );

  // Enter in a field would start the job.
  function onkeydown(event) {
    if (event.key === "Enter" && event.target.matches("input:not([type=file]), select"))
      event.preventDefault();
  }

  function changed(event) {
    event?.target.removeAttribute("aria-invalid");
    if (event && (fault instanceof Mistake || fault instanceof Refusal)) update(problem);
    options.nameControl.placeholder = files.chosen().title ?? "";
    rows.changed();
    showTrial();
  }

  const isTried = (request) => trial && equal(trial.request, tried(request));

  function showTrial() {
    let request;
    try {
      request = { ...typed(), ...files.chosen().input };
    } catch {
      request = {}; // half typed
    }
    update(trialCard, trial?.view(isTried(request)));
  }

  // `action` is start, sample or dry_run.
  async function send(action, anyway) {
    const [values, size, { title }] = [typed(), action === "sample" && sample.read(), files.chosen()];
    if (size === undefined) throw new Mistake("Say how many rows the trial takes.", sample.control);
    const step = (text) => update(status, waiting(text));
    step("Waiting for the upload…");
    const request = isRetry ? values : { name: title?.slice(0, 512), ...values, ...(await files.ready()) };
    step("Checking the first rows…");
    const preview = await rows.check(tried(request));
    if (!anyway && preview.data.length && preview.data.every((row) => row.error))
      throw new FailingRows(preview);
    step("Starting…");
    files.keep();
    if (action === "sample") return tryFirst(request, size);
    const seeded = isTried(request)
      ? { ...request, params: { ...seedOf(trial.job()), ...request.params } }
      : request;
    const job = await starters[action].start(
      path,
      action === "dry_run" ? { ...request, dry_run: true } : seeded,
    );
    if (location.hash === address) location.hash = `#/jobs/${job.id}`;
    else tell("good", jobLink(job.id, jobName(job)), " has started.");
  }

  async function tryFirst(request, size) {
    if (trial && endedAt(trial.job())) starters.sample.reset();
    const job = await starters.sample.start(path, { ...tried(request), name: request.name, sample: size });
    if (job.id !== trial?.job().id) trial?.cancel();
    trial = trialOf(job, tried(request));
    showTrial();
    if (location.hash === address) trialCard.scrollIntoView({ block: "nearest" });
    else tell("good", html("a.link", { href: address }, `The trial of ${jobName(job)}`), " has started.");
  }

  function refuse(error, action) {
    fault = error;
    const anyway = html("button", { value: action, name: "anyway" }, "Go on anyway");
    const text = html(
      "span",
      error.message,
      error instanceof AlreadyStarted && [
        " ",
        jobLink(error.jobId, "Open it"),
        ", or press again for a second job.",
      ],
    );
    update(problem, html("p.notice.bad.row.apart", { role: "alert" }, text, error.mayBeWrong && anyway));
    if (location.hash !== address)
      return tell("bad", `${error.message} `, html("a.link", { href: address }, "Back to the form"));
    const name = error.param?.split(".").at(-1);
    const control =
      error.control ?? [...node.elements].find((each) => each.name === name && !each.closest("[hidden]"));
    control?.setAttribute("aria-invalid", true);
    control?.closest("details")?.setAttribute("open", "");
    problem.scrollIntoView({ block: "nearest" });
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (buttons.disabled) return;
    const { value: action, name } = event.submitter;
    for (const each of node.querySelectorAll("[aria-invalid]")) each.removeAttribute("aria-invalid");
    [buttons.disabled, starting] = [true, starting + 1];
    update(problem);
    const attempt = () => send(action, name === "anyway");
    const withNewUpload = (error) => (files.recover(error) ? attempt() : Promise.reject(error));
    await attempt()
      .catch(withNewUpload)
      .catch((error) => refuse(error, action));
    [buttons.disabled, starting] = [false, starting - 1];
    update(status);
    if (document.activeElement === document.body) event.submitter.focus({ preventScroll: true });
  }

  async function fill(models) {
    options.offer(models);
    if (earlier) {
      options.write(writeAll(fileOptions, requestOf(earlier, Object.keys(known.JobRequest.properties))));
      fileDetails.open = Object.keys(readAll(fileOptions)).length > 0;
      if (isRetry) before = options.read();
      else await files.takeOver(earlier);
    }
  }

  async function refresh(models) {
    options.offer(models);
    const names = models.map(({ id }) => id);
    if (!equal(served, names)) changed();
    served = names;
    rows.look();
    await trial?.refresh().catch((error) => (error.status === 404 ? (trial = null) : Promise.reject(error)));
    showTrial();
  }

  const leave = () => Object.values(starters).forEach((each) => each.reset());
  return { node, fill, refresh, leave };
}
