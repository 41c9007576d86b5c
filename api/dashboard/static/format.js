// Numbers and times as people read them.

export const count = (value) => value.toLocaleString("en");

export const short = (value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: Math.abs(value) < 10 ? 2 : 3 });

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
  });

// A score or a probability, short enough for a table.
export const decimal = (value) => String(Number(value.toPrecision(Math.abs(value) < 1000 ? 4 : 7)));

// Only none is 0%, and only all is 100%.
export function percent(share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  if (share > 0.999 && share < 1) return "over 99.9%";
  return share.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });
}

// Rising numbers, each with as many digits as it takes to tell them all apart.
export function apart(values) {
  const largest = Math.max(...values.map(Math.abs));
  const notation = largest < 1e-4 || largest >= 1e12 ? "scientific" : "standard";
  const whole = notation === "standard" ? Math.ceil(Math.log10(largest + 1)) : 0;
  for (let digits = Math.max(3, whole); ; digits++) {
    const texts = values.map((value) =>
      value.toLocaleString("en", { notation, maximumSignificantDigits: digits }),
    );
    if (new Set(texts).size === texts.length || digits >= 17) return texts;
  }
}
