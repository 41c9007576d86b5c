// What a trial shows: its estimate of the whole job, and its first rows with their prompts.

import { html, list } from "./dom.js";
import { count, duration, percent, short } from "./format.js";
import { answerTitle, blocks, readRow, rowBadges } from "./row.js";
import { readPage } from "./view.js";

const SHOWN_ANSWERS = 4;

export function estimateFigures({ estimate }) {
  const share = (value, tone) => html(value ? `span.${tone}` : "span", percent(value));
  return list("figures", [
    ["Rows in all", count(estimate.rows)],
    [
      "Time, on one worker",
      estimate.seconds == null ? "–" : estimate.seconds < 1 ? "under 1 s" : duration(estimate.seconds),
    ],
    ["Tokens in", short(estimate.input_tokens)],
    ["Tokens out", estimate.output_tokens ? short(estimate.output_tokens) : null],
    ["Cut off", estimate.output_tokens ? share(estimate.cut_off, "warned") : null],
    ["Failed", share(estimate.failed, "bad")],
  ]);
}

export async function trialTable(job, size = 5) {
  const page = await readPage(job.id, {}, size);
  const rows = await Promise.all(page.rows.map(({ index }) => readRow(job.id, index)));
  const said = (answer) => answer.blocks.filter(({ label }) => label !== "finish_reason");
  const line = (row) => {
    const prompt = [...row.prompt, ...(row.answers[0]?.prompts[0]?.blocks ?? [])];
    const columns = () =>
      row.columns.flatMap(({ name, blocks: own }) => own.map((block) => ({ ...block, label: name })));
    const unshown = row.answer_count - SHOWN_ANSWERS;
    return html(
      "tr",
      html("td", { "data-label": "Line" }, count(row.line)),
      html("td", html("div.long", blocks(prompt.length ? prompt : columns()))),
      html(
        "td",
        html("div.row", rowBadges(row)),
        html(
          "div.long",
          row.error && html("div.text.failure", row.error.message),
          row.answers
            .slice(0, SHOWN_ANSWERS)
            .map((answer) => html("div.answer", answerTitle(answer), blocks(said(answer)))),
          unshown > 0 && html("small", `${count(unshown)} more`),
          row.state === "succeeded" && !row.answer_count && html("small", "No records"),
        ),
      ),
    );
  };
  const header = html(
    "tr",
    ["Line", "Prompt", "Answer"].map((name) => html("th", name)),
  );
  return html("table.tried", html("thead", header), html("tbody", rows.map(line)));
}
