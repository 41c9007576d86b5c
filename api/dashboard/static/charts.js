// Small charts. Two are drawn in a 100 by 100 box that stretches to fit; their labels are HTML, which does not.

import { html, svg } from "./dom.js";
import { apart, count, percent, plural, short } from "./format.js";

const MIN_BINS = 12;
const MAX_BINS = 24;
const MAX_BARS = 12;

// The next even multiple of a power of ten, so that the middle line is a round number too.
function ceiling(value) {
  const step = 2 * 10 ** Math.floor(Math.log10(value / 2 || 1));
  return Math.ceil(value / step) * step || 2;
}

function frame(label, top, ends, marks) {
  const lines = [0, 50, 100].map((y) => svg("line", { x1: 0, x2: 100, y1: y, y2: y }));
  return html(
    "figure.chart",
    html(
      "div.scale.y",
      [0, top / 2, top].map((value) => html("span", short(value))),
    ),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      lines,
      marks,
    ),
    html(
      "div.scale.x",
      ends.map((text) => html("span", text)),
    ),
  );
}

// `values` are evenly spaced between the two labels in `ends`.
export function lineChart(label, values, ends) {
  const top = ceiling(Math.max(...values));
  const line = values.length === 1 ? [values[0], values[0]] : values;
  const points = line
    .map((value, at) => `${(100 * at) / (line.length - 1)},${100 - (100 * value) / top}`)
    .join(" ");
  return frame(label, top, ends, [
    svg("polygon", { points: `0,100 ${points} 100,100` }),
    svg("polyline", { points }),
  ]);
}

export function histogram(label, values, noun) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const span = values.reduce((a, b) => Math.max(a, b)) - low;
  // Whole numbers get bins of a whole width; any other would give some bins more of them than others.
  const whole = values.every(Number.isInteger);
  const width = whole ? Math.ceil((span + 1) / MAX_BINS) : span / (MAX_BINS - 0.5) || 1;
  const needed = Math.max(Math.floor(span / width) + 1, MIN_BINS);
  const bins = Array(needed + (needed % 2)).fill(0); // an even number, so that an edge lies in the middle
  for (const value of values) bins[Math.floor((value - low) / width)] += 1;

  const top = ceiling(Math.max(2, ...bins));
  const edges = apart([...bins, 0].map((_, bin) => low + bin * width));
  const range = (bin) => (whole && width === 1 ? edges[bin] : `${edges[bin]} to ${edges[bin + 1]}`);
  const bars = bins.map((size, bin) =>
    svg(
      "rect",
      {
        x: (100 * (bin + 0.07)) / bins.length,
        width: 86 / bins.length,
        y: 100 - (100 * size) / top,
        height: (100 * size) / top,
      },
      svg("title", {}, `${range(bin)}: ${plural(size, noun)}`),
    ),
  );
  return frame(label, top, [edges[0], edges[bins.length / 2], edges.at(-1)], bars);
}

// `counts` are pairs of a label and its count. Those past the first few share a bar.
export function shares(counts) {
  const sum = (pairs) => pairs.reduce((total, [, size]) => total + size, 0);
  const rest = counts.length > MAX_BARS ? counts.slice(MAX_BARS - 1) : [];
  const shown = rest.length
    ? [...counts.slice(0, MAX_BARS - 1), [html("span.muted", `${count(rest.length)} others`), sum(rest)]]
    : counts;
  const total = sum(counts);
  const line = ([label, size]) =>
    html(
      "li",
      html("span", label === "" ? html("span.muted", "empty") : label),
      html("div.bar", html("div.good", { style: { width: `${(100 * size) / total}%` } })),
      html("span", count(size)),
      html("span.muted", percent(size / total)),
    );
  return html("ul.shares", shown.map(line));
}
