// Shows what the service makes of a job's first rows: their columns, and what the model would get.

import { empty, html, table } from "./dom.js";
import { count, words } from "./format.js";

const SHOWN_ROWS = 5;
const SHOWN_COLUMNS = 50;
const CELL_CHARACTERS = 200;
const PROMPTS = ["prompt", "input", "state", "query", "queries", "documents", "responses", "instructions"];

const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

const warningNotes = (warnings) =>
  warnings.map(({ first_line, message }) =>
    html("p.notice.warn", (first_line ? `line ${count(first_line)}: ` : "") + message),
  );

export function rowsTable({ columns, data, warnings }) {
  const shown = columns.slice(0, SHOWN_COLUMNS);
  const cell = (row, name) => (Object.hasOwn(row.columns, name) ? asText(row.columns[name]) : "");
  const cells = (row) => [
    count(row.line),
    ...shown.map((name) => html("div.one-line", cell(row, name).slice(0, CELL_CHARACTERS))),
  ];
  return [
    html(
      "div.scrolls",
      { tabindex: 0 },
      table("first-rows", ["Line", ...shown], data.slice(0, SHOWN_ROWS).map(cells)),
    ),
    shown.length < columns.length &&
      html("small", `The first ${shown.length} of ${count(columns.length)} columns.`),
    ...warningNotes(warnings),
  ];
}

// Buttons that write a column into the template of `form` that was used last.
export function columnButtons(form, columns) {
  const insert = (name) => {
    const templates = [...form.querySelectorAll("[data-template]")].filter((each) => each.checkVisibility());
    const used = (each) => Number(each.dataset.usedAt ?? 0);
    const [template] = templates.sort((a, b) => used(b) - used(a));
    template?.setRangeText(`{${name}}`, template.selectionStart, template.selectionEnd, "end");
    template?.dispatchEvent(new Event("input", { bubbles: true }));
    template?.focus();
  };
  form.addEventListener("focusin", noteUse);
  const button = (name) =>
    html("button.column", { type: "button", onclick: () => insert(name) }, `{${name}}`);
  return [
    columns.length > 0 &&
      html("div.row.close", html("small", "Insert"), columns.slice(0, SHOWN_COLUMNS).map(button)),
    html(
      "datalist",
      { id: "columns" },
      columns.map((value) => html("option", { value })),
    ),
  ];
}

const noteUse = ({ target, timeStamp }) => target.matches("textarea") && (target.dataset.usedAt = timeStamp);

// Pairs of who speaks, or what the text is for, and the text.
function turns(label, value) {
  if (!Array.isArray(value)) {
    if (value?.role) return turns(words(String(value.role)), value.content ?? value.tool_calls);
    if (/^(input_)?image/.test(value?.type)) return [[label, "(an image)"]];
    return [[label, /^(input_|output_)?text$/.test(value?.type) ? value.text : value]];
  }
  return value.every((item) => typeof item === "number")
    ? [[label, value]]
    : value.flatMap((item) => turns(label, item));
}

// The row at `place` as the model would get it, with buttons that call `go` with another place.
export function promptOf({ data, warnings }, place, go, known) {
  if (!data.length) return [empty("None of its rows has been read yet.")];
  const { line, input, error } = data[place];
  const failing = data.filter((row) => row.error).length;
  const step = (label, sign, by) =>
    html(
      "button.quiet",
      { type: "button", "aria-label": label, onclick: () => go((place + by + data.length) % data.length) },
      sign,
    );
  const parts = ["messages", ...PROMPTS]
    .filter((name) => input?.[name] != null)
    .flatMap((name) => turns(words(name), input[name]));
  return [
    html(
      "div.row.apart",
      html("small", `Line ${count(line)}`),
      html("div", step("Previous row", "←", -1), step("Next row", "→", 1)),
    ),
    html(
      "div.stack.close",
      error && html("p.notice.bad", error),
      !error && !input && html("p.muted", "This row suits the stages. A trial shows what they make of it."),
      parts.map(([label, value]) => html("div.turn", html("small", label), html("div", asText(value)))),
    ),
    html(
      "div.stack.close",
      failing > 0 &&
        failing < data.length &&
        html(
          "p.notice.warn",
          `${failing} of the first ${data.length} rows would fail, from line ${count(data.find((row) => row.error).line)}.`,
        ),
      warningNotes(warnings.filter(({ code }) => !known.includes(code))),
    ),
  ];
}
