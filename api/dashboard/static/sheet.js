// A page of rows as a table: the user's columns, and the answers'.

import { html } from "./dom.js";
import { count, decimal } from "./format.js";
import { answerTitle, rowBadges } from "./row.js";
import { addressOf } from "./view.js";

const WIDE_CHARACTERS = 40;
const FITTING_COLUMNS = 5; // after more, the answers would be out of sight, so they come first

// `sought` is the index of a row to point out.
export function sheet(id, view, { columns, outputs, rows }, sought) {
  const answers = rows.flatMap((row) => row.answers);
  const titled = answers.some((answer) => answer.title || answer.won);
  const ours = outputs.length ? outputs : ["answer"];
  const head = (style, holders) => (name, at) => {
    const wide = holders.some(({ cells }) => cells[at]?.length > WIDE_CHARACTERS);
    return html(`th.${style}${wide ? ".wide" : ""}`, { title: name }, name);
  };
  const cell = (value) =>
    typeof value === "number"
      ? html("span.number", { title: value }, decimal(value))
      : html(
          value?.length > WIDE_CHARACTERS ? "div.clipped.lengthy" : "div.clipped",
          { dir: "auto" },
          value ?? "",
        );
  const width = ours.length + titled;
  const arranged = (own, answered) => (columns.length > FITTING_COLUMNS ? [answered, own] : [own, answered]);

  // Each answer has a line, beside which the row's own cells stand once.
  function lines(row) {
    const unshown = row.answer_count - row.answers.length;
    const made = row.answers.map((answer) => [
      titled && html("td.ours", answerTitle(answer)),
      ours.map((_, at) => html("td.ours", cell(answer.cells[at]))),
    ]);
    const across = (...children) => html("td.ours", { colspan: width }, children);
    if (unshown) made.splice(-1, 0, across(html("small", `${count(unshown)} more`)));
    const badges = rowBadges(row).filter(Boolean);
    if (badges.length || !made.length) {
      const cause = row.error && html("div.clipped.failure", row.error.message);
      made.push(across(html("div.row", badges), cause, !badges.length && html("small", "No records")));
    }
    const own = (style, ...children) => html(`td${style}`, { rowspan: made.length }, children);
    const link = html(
      "a.link",
      { href: addressOf(id, { ...view, row: row.index }), "aria-label": `Row ${row.index}` },
      count(row.index),
    );
    const first = [
      own(".place", link),
      own(".place.muted", count(row.line), row.file && html("small", row.file)),
      arranged(
        row.cells.map((value) => own("", cell(value))),
        made[0],
      ),
    ];
    return html(
      row.index === sought ? "tbody.sought" : "tbody",
      made.map((cells, at) => html("tr", { "data-index": row.index }, at ? cells : first)),
    );
  }

  const header = html(
    "tr",
    html("th.place", "Row"),
    html("th.place", "Line"),
    arranged(columns.map(head("own", rows)), [titled && html("th.ours"), ours.map(head("ours", answers))]),
  );
  return html("table", html("thead", header), rows.map(lines));
}
