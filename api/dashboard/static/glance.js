// A job's results at a glance: its stages' counts, its labels, its pairs, its numbers and its pace.

import { histogram, lineChart, shares } from "./charts.js";
import { card, html, table } from "./dom.js";
import { apart, count, duration, percent, plural, short } from "./format.js";

const CHART_STEPS = 30;
const MEASURES = {
  ":output_tokens": "Answer length, in tokens",
  ":input_tokens": "Input length, in tokens",
  ":records": "Records in a row",
};

export function glanceCards(job, glance) {
  const note = (rows) =>
    rows < glance.completed ? `a sample of ${plural(rows, "row")}` : plural(rows, "row");
  const labels = ({ name, counts, rows }) => card(`Spread of ${name}`, note(rows), shares(counts));
  const numbers = ({ name, values }) => {
    const title =
      MEASURES[name] ??
      (name === "score" && ["reward", "best_of_n"].includes(job.kind)
        ? "Reward scores"
        : `Spread of ${name}`);
    return card(title, note(glance.sampled), histogram(title, values, name in MEASURES ? "row" : "answer"));
  };
  return [
    glance.pairs && pairsCard(glance.pairs, note(glance.pairs.rows)),
    glance.labels.map(labels),
    glance.numbers.map(numbers),
  ];
}

function pairsCard({ counts, sides }, note) {
  const [first, second] = sides ?? ["the first answer", "the second answer"];
  const { first: won = 0, second: lost = 0, tie = 0 } = Object.fromEntries(counts);
  const pairs = won + lost + tie;
  return card(
    "Pairs",
    note,
    html(
      "p",
      `In ${plural(pairs, "pair")}, ${first} scored higher than ${second} `,
      html("strong", percent(won / pairs)),
      " of the time.",
    ),
    shares([[`${first} won`, won], [`${second} won`, lost], ...(tie ? [["tied", tie]] : [])]),
  );
}

export function stagesCard(job) {
  const records = job.kind === "stages";
  const cells = (stage, place) => [
    `${place + 1} ${stage.op === "request" ? "generate" : stage.op}`,
    stage.provenance && [
      stage.model,
      html("small", `${stage.provenance.dtype} · ${stage.provenance.revision}`),
    ],
    count(stage.completed),
    html(stage.failed ? "span.bad" : "span", count(stage.failed)),
    ...(records ? [stage.records_in, stage.records_out, stage.dropped].map(count) : []),
    short(stage.usage.total_tokens),
  ];
  const headers = [
    "Stage",
    "Model",
    "Rows passed",
    "Failed",
    ...(records ? ["Records in", "Out", "Dropped"] : []),
    "Tokens",
  ];
  return (
    (records || job.stages.length > 1) &&
    card("Stages", null, table("stages", headers, job.stages.map(cells)))
  );
}

// The API gives running totals at uneven times. The chart wants a rate for each of some even steps.
export function throughputCard(points) {
  if (points.length < 2) return null;
  const title = "Rows a second";
  const [start, seconds] = [points[0].time, points.at(-1).time - points[0].time];
  const steps = Math.ceil(Math.min(CHART_STEPS, points.length / 4, seconds));
  const rowsBy = (step) => {
    const time = start + (seconds * step) / steps;
    const next = points.findIndex((point) => point.time > time);
    if (next < 0) return points.at(-1).rows;
    const [a, b] = [points[next - 1], points[next]];
    return a.rows + ((b.rows - a.rows) * (time - a.time)) / (b.time - a.time);
  };
  const rates = Array.from(
    { length: steps },
    (_, step) => ((rowsBy(step + 1) - rowsBy(step)) * steps) / seconds,
  );
  const times = [0, seconds / 2, seconds];
  const ends = seconds < 10 ? apart(times).map((time) => `${time} s`) : times.map(duration);
  return card(title, null, lineChart(title, rates, ends));
}
