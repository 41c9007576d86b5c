// One row whole, in a dialog over the table.

import { get } from "./api.js";
import { badge, html, waiting } from "./dom.js";
import { count } from "./format.js";
import { LAST, addressOf, readPage } from "./view.js";

const STATES = { failed: ["bad", "Failed"], waiting: ["busy", "Waiting"], not_run: ["idle", "Not run"] };
const CUTS = { answer: "Answer cut off", input: "Input cut" };
const FOLDED_CHARACTERS = 2000;
const FOLDED = /(^|_)(embedding|logprobs)$/;

export const readRow = (id, index) => get(`dashboard/jobs/${id}/rows/${index}`);

export const rowBadges = (row) => [
  row.state in STATES && badge(...STATES[row.state]),
  row.cut && badge("warn", CUTS[row.cut]),
  row.mended_by &&
    html(
      "a.badge.good",
      { href: addressOf(row.mended_by, { from: row.index, row: row.index }) },
      "Answered in a retry",
    ),
];

export const answerTitle = ({ title, won }) =>
  (title || won) && html(won ? "span.side.won" : "span.side", [title, won && "✓"].filter(Boolean).join(" "));

function content({ label, text, picture }) {
  if (picture) return html("img.picture", { src: picture, alt: "The row's picture" });
  if (text === "") return html("span.muted", "empty");
  const whole = html("div.text", { dir: "auto" }, text);
  const folded = text.length > FOLDED_CHARACTERS && (FOLDED.test(label) || /^\[[-\d]/.test(text));
  return folded ? html("details", html("summary", `${text.slice(0, 60)}…`), whole) : whole;
}

// Several blocks in a row under one label, such as a text and its picture, have it once.
export const blocks = (all) =>
  html(
    "dl.blocks",
    all.map((block, at) => [
      block.label !== all[at - 1]?.label && html("dt", block.label),
      html(/(^|_)reasoning(_content)?$/.test(block.label) ? "dd.muted" : "dd", content(block)),
    ]),
  );

const part = (title, ...children) => html("section", html("h3", title), children);

function answers(row) {
  const several = row.answer_count > 1;
  const one = (answer, place) =>
    html(
      "div.answer",
      (several || answer.title) &&
        html("h4", several && `${place + 1} of ${count(row.answer_count)} `, answerTitle(answer)),
      answer.prompts.map(({ output, blocks: turns }) =>
        html("details", { open: !several }, html("summary", `Prompt for ${output}`), blocks(turns)),
      ),
      blocks(answer.blocks),
    );
  const unshown = row.answer_count - row.answers.length;
  return part(
    several ? "Answers" : "Answer",
    row.answers.map(one),
    !row.answer_count && html("p.muted", "The stages left no record of this row."),
    unshown > 0 && html("p.muted", `The downloads have the other ${count(unshown)}.`),
  );
}

function whole(row) {
  const inColumn = ({ name, blocks: own }) =>
    own.map((block) => ({ ...block, label: block.label ? `${name}: ${block.label}` : name }));
  return [
    row.error &&
      part(
        "Error",
        html("p.notice.bad.text", row.error.message),
        html("small", html("code", row.error.code)),
      ),
    row.unread != null && part("As it is in the file", html("div.text", row.unread)),
    row.prompt.length > 0 && part("Prompt", blocks(row.prompt)),
    row.state === "succeeded" && answers(row),
    row.columns.length > 0 && part("Your columns", blocks(row.columns.flatMap(inColumn))),
    row.settings &&
      html("details", html("summary", "The request's other fields"), html("code", row.settings)),
  ];
}

// `go` is told when the user closes the dialog, or steps to another row.
export function rowDialog(id, go) {
  const [title, badges] = [html("h2", { id: "row-title" }), html("div.row")];
  const [place, body] = [html("small"), html("div.stack")];
  const step = (label, side) => html("button", { onclick: () => go({ ...view, row: beside[side] }) }, label);
  const steps = [step("← Previous row", 0), step("Next row →", 1)];
  const close = html("button", { autofocus: true, onclick: () => node.close() }, "Close");
  const head = html(
    "div.row.apart",
    html("div", html("div.row", title, badges), place),
    html("div.row", steps, close),
  );
  const node = html("dialog.whole-row", { "aria-labelledby": "row-title" }, html("div", head, body));
  let [view, beside, shown, turn] = [{}, [], null, 0];

  node.onclose = () => !node.open && view.row != null && go({ ...view, row: null });
  node.onmousedown = ({ target }) => target === node && node.close();
  node.onkeydown = ({ key, altKey, metaKey, shiftKey }) =>
    void (altKey || metaKey || shiftKey || steps[["ArrowLeft", "ArrowRight"].indexOf(key)]?.click());

  function point(indices) {
    beside = indices;
    steps.forEach((button, side) => {
      if (beside[side] == null && button === document.activeElement) close.focus();
      button.disabled = beside[side] == null;
    });
  }

  async function neighbour(bound, index) {
    if (index < 0 || index > LAST) return null;
    const [row] = (await readPage(id, { show: view.show, like: view.like, [bound]: index }, 1)).rows;
    return row && (bound === "to" ? row.index <= index : row.index >= index) ? row.index : null;
  }

  async function read(index) {
    const mine = ++turn;
    try {
      const [row, ...near] = await Promise.all([
        readRow(id, index),
        neighbour("to", index - 1),
        neighbour("from", index + 1),
      ]);
      if (mine !== turn) return;
      point(near);
      if (shown?.index === index && shown.state === row.state) return;
      shown = row;
      place.textContent = `Line ${count(row.line)} of ${row.file ?? "the input"}`;
      badges.replaceChildren(...rowBadges(row).filter(Boolean));
      body.replaceChildren(...whole(row).filter(Boolean));
      node.scrollTop = 0;
    } catch (error) {
      if (mine === turn) body.replaceChildren(html("p.notice.bad", { role: "alert" }, error.message));
    }
  }

  // Called at each refresh too, which reads a row again until it has its result.
  function show(next) {
    const moved = next.row !== view.row;
    view = next;
    if (view.row == null) return node.close();
    if (moved) {
      [shown, title.textContent, place.textContent] = [null, `Row ${count(view.row)}`, ""];
      badges.replaceChildren();
      body.replaceChildren(waiting("Loading…"));
    }
    if (node.isConnected && !node.matches(":modal")) {
      node.removeAttribute("open"); // which it keeps if the page was taken away, as for the key form
      node.showModal();
    }
    if (!shown || shown.state === "waiting") return read(view.row);
  }

  return { node, show };
}
