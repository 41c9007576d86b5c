// A job's results as they arrive: each prompt beside its answer, and a histogram of them all.

import { get } from "./api.js";
import { histogram } from "./charts.js";
import { card, empty, html, table } from "./dom.js";
import { count, plural } from "./format.js";

const PAGE_SIZE = 200;
const SAMPLE_ROWS = 1000; // a browser cannot follow a million rows, so it reads only the first and the latest
const SHOWN_ROWS = 10;
const MAX_CHARACTERS = 4000;

// Follows a job's results, one page for each call of `readMore`.
export function resultFeed(id) {
  const values = [];
  let [total, sampled, after, latest, latestDone, paused] = [0, 0, undefined, [], 0, false];

  async function readMore(job, done) {
    const path = `jobs/${id}/results`;
    total = done;
    if (done > latestDone && !paused) {
      latest = (await get(path, { order: "desc", limit: SHOWN_ROWS, include_input: true })).data;
      latestDone = done;
    }
    if (sampled >= Math.min(done, SAMPLE_ROWS)) return;
    const page = await get(path, { after, limit: PAGE_SIZE });
    values.push(...page.data.filter(succeeded).flatMap((result) => measures(job, result.response.body)));
    [sampled, after] = [sampled + page.data.length, page.last_id];
  }

  function histogramCard(job) {
    const title =
      {
        generation: "Answer length, in tokens",
        embedding: "Input length, in tokens",
        stages: "Records in a row",
      }[decides(job) ? "embedding" : job.kind] ?? "Reward scores";
    const note = sampled > 0 && `${sampled < total ? "first " : ""}${plural(sampled, "row")}`;
    return card(title, note, values.length ? histogram(title, values) : empty("No answers yet."));
  }

  function tableCard(running) {
    const cells = (result) => [count(result.index), text(prompt(result)), answer(result)];
    const onclick = ({ target }) => (target.textContent = (paused = !paused) ? "Resume" : "Pause");
    const note = [
      latestDone > SHOWN_ROWS && `latest ${SHOWN_ROWS} of ${count(latestDone)}`,
      (running || paused) && html("button", { onclick }, paused ? "Resume" : "Pause"),
    ];
    return card(
      "Results",
      note,
      latest.length
        ? table("results", ["Row", "Input", "Answer"], latest.map(cells))
        : empty("No results yet."),
    );
  }

  return { readMore, histogramCard, tableCard };
}

const succeeded = (result) => result.response?.status_code === 200;

const scores = (body) =>
  (body.choices ?? body.data ?? body.results).map((item) => item.score ?? item.relevance_score);

const decides = (job) => job.kind === "generation" && job.endpoint === "/v1/systemone";

function measures(job, body) {
  if (job.kind === "stages") return body.records.length;
  if (decides(job)) return body.usage.input_tokens;
  if (job.kind === "embedding") return body.usage.prompt_tokens;
  if (job.kind === "generation")
    return Math.round(
      (body.usage.completion_tokens ?? body.usage.output_tokens) / (body.choices?.length ?? 1),
    );
  return scores(body).filter((score) => score != null);
}

const text = (value, style = "text") =>
  html(`div.${style}`, value.length > MAX_CHARACTERS ? `${value.slice(0, MAX_CHARACTERS)}…` : value);

// Text, a list of texts, a message or a conversation, as plain lines.
function plain(value) {
  if (value == null || typeof value === "string") return value ?? "";
  if (!Array.isArray(value)) return plain(value.content ?? value.text ?? JSON.stringify(value));
  if (value.every((item) => typeof item === "number")) return value.join(" ");
  return value
    .map((item) => (item?.role && value.length > 1 ? `${item.role}: ` : "") + plain(item))
    .join("\n");
}

function prompt({ input, columns }) {
  return plain(input?.messages ?? input?.prompt ?? input?.input ?? input?.query ?? input?.queries ?? input?.text_1 ?? input?.state ?? columns);
}

function answer(result) {
  const body = result.response?.body;
  if (!succeeded(result)) return html("span.bad", (body ?? result).error.message);
  if (body.records) return records(body.records, result.columns);
  if (body.output) return text(plain(body.output));
  if (body.answers) return Object.entries(body.answers).map(decision);
  const candidates = result.input?.responses ?? [result.input?.documents ?? result.input?.text_2].flat();
  return (body.choices ?? body.data ?? body.results).map((item) => {
    if (item.embedding) return html("div", html("code.muted", vector(item.embedding)));
    const score = item.score ?? item.relevance_score;
    const label = item.label ?? (score == null ? item.logits?.map(decimal).join(", ") : decimal(score));
    const said = item.message?.tool_calls ?? item.message?.content ?? item.text ?? candidates[item.index];
    return html("div.answer", label && html("code.score", label), text(plain(said)));
  });
}

// What the stages added to each of the first records.
function records(all, columns) {
  const cell = (value) =>
    Array.isArray(value) && typeof value[0] === "number" ? vector(value) : value?.trim ? value : JSON.stringify(value);
  const added = (record) =>
    Object.entries(record)
      .filter(([name]) => !(name in columns || name.replace("input.", "") in columns) || `input.${name}` in record)
      .map(([name, value]) => `${name}: ${cell(value)}`);
  return [
    all.slice(0, SHOWN_ROWS).map((record) => html("div.answer", text(added(record).join("\n")))),
    (!all.length || all.length > SHOWN_ROWS) && html("small", plural(all.length, "record")),
  ];
}

function decision([name, answer]) {
  const value = answer.choice ?? decimal(answer[answer.type]);
  const share = answer.choice == null ? "" : ` (${decimal(answer.probabilities[answer.choice])})`;
  return text(`${name}: ${value}${share}`);
}

const decimal = (value) => value.toFixed(3);

const vector = (values) =>
  Array.isArray(values)
    ? `[${values.slice(0, 4).map(decimal).join(", ")}, …] ${plural(values.length, "dimension")}`
    : "a vector, in base64";
