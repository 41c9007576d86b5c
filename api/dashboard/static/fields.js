// The form's fields. Each holds one value of a request, as text that a person can type.

import { parseJson } from "./api.js";
import { html } from "./dom.js";

// What the user has to mend before anything is sent.
export class Mistake extends Error {
  constructor(message, control) {
    super(message);
    this.control = control;
  }
}

const lines = (text) => text.split("\n").filter((line) => line.trim());

function jsonOrText(text) {
  try {
    return parseJson(text);
  } catch {
    return text;
  }
}

// Quoted only where the bare text would be read as something else.
const spelled = (value) =>
  typeof value === "string" && /^\S(.*\S)?$/.test(value) && jsonOrText(value) === value
    ? value
    : JSON.stringify(value);

function parseNumber(text) {
  if (!/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text.trim()) || !Number.isFinite(Number(text)))
    throw new Error(`write a number such as 20 or 0.5, not ${text}`);
  return Number(text);
}

function parsePairs(text) {
  const pairs = new Map();
  for (const line of lines(text)) {
    const [, name, value] = line.match(/^\s*([^=\s]+)\s*=\s*(.*?)\s*$/) ?? [];
    if (!name) throw new Error(`write each as NAME=VALUE, not as ${line}`);
    if (pairs.has(name)) throw new Error(`${name} is there twice`);
    pairs.set(name, jsonOrText(value));
  }
  return Object.fromEntries(pairs);
}

const parseNames = (text) =>
  (text.includes("\n") ? lines(text) : lines(text.replaceAll(",", "\n"))).map((name) => name.trim());

function parseDocument(text) {
  try {
    return parseJson(text);
  } catch (error) {
    throw new Error(`this is not JSON (${error.message})`);
  }
}

const same = (value) => value;

// For each kind of value: its element, how text becomes the value, and how the value becomes text.
const KINDS = {
  word: ["input", (text) => text.trim(), same],
  text: ["textarea.prose", same, same],
  number: ["input", parseNumber, JSON.stringify],
  scalar: ["input", jsonOrText, spelled],
  names: [
    "textarea.prose",
    parseNames,
    (names) => (names.join().split(",").length > names.length ? `${names.join("\n")}\n` : names.join(", ")),
  ],
  pairs: [
    "textarea",
    parsePairs,
    (pairs) =>
      Object.entries(pairs)
        .map(([name, value]) => `${name}=${spelled(value)}`)
        .join("\n"),
  ],
  json: ["textarea", parseDocument, (value) => JSON.stringify(value, null, 2)],
};

let made = 0;

function labelled(label, control, hint) {
  control.id = `field-${++made}`;
  const note = html("small", { id: `${control.id}-hint` }, hint);
  control.setAttribute("aria-describedby", note.id);
  return html("div.field", html("label", { for: control.id }, label), control, note);
}

// `read` gives undefined for an empty field. What `write` put there comes back exactly, until it is edited.
export function field(kind, name, label, { hint, ...attributes } = {}) {
  const [selector, parse, format] = KINDS[kind];
  const control = html(selector, {
    name,
    rows: selector === "input" ? null : 2,
    spellcheck: "false",
    ...attributes,
  });
  let written = { text: "" };
  return {
    node: labelled(label, control, hint),
    control,
    read() {
      if (control.value === written.text) return written.value;
      try {
        return control.value.trim() ? parse(control.value) : undefined;
      } catch (error) {
        throw new Mistake(`${label}: ${error.message}.`, control);
      }
    },
    write(value) {
      control.value = value == null ? "" : format(value);
      written = { text: control.value, value: value ?? undefined };
    },
  };
}

// `offer` takes pairs of a value and its label. A choice that was made stays, though it be offered no more.
export function choice(name, label, choices = [], hint = null) {
  const control = html("select", { name });
  let offered;
  function offer(pairs, chosen = control.value) {
    offered = pairs;
    const all = !chosen || pairs.some(([value]) => value === chosen) ? pairs : [...pairs, [chosen, chosen]];
    const options = all.map(([value, text]) => html("option", { value }, text));
    if (options.length !== control.length || options.some((each, at) => !each.isEqualNode(control[at])))
      control.replaceChildren(...options);
    if (chosen) control.value = chosen;
    else control.selectedIndex = 0;
  }
  offer(choices);
  return {
    node: labelled(label, control, hint),
    control,
    offer,
    read: () => control.value || undefined,
    write: (value) => offer(offered, value ?? ""),
  };
}

export function flag(name, label) {
  const control = html("input", { name, type: "checkbox" });
  return {
    node: html("label.flag", control, label),
    control,
    read: () => control.checked || undefined,
    write: (value) => (control.checked = Boolean(value)),
  };
}

// The values of those fields that are filled in and not hidden.
export const readAll = (fields) =>
  Object.fromEntries(
    Object.entries(fields)
      .filter(([, each]) => !each.node.closest("[hidden]"))
      .map(([name, each]) => [name, each.read()])
      .filter(([, value]) => value !== undefined),
  );

// Returns the values that have no field.
export function writeAll(fields, values) {
  for (const [name, each] of Object.entries(fields)) each.write(values[name]);
  return Object.fromEntries(Object.entries(values).filter(([name]) => !Object.hasOwn(fields, name)));
}

export const side = (...fields) =>
  html(
    "div.columns",
    fields.map((each) => each.node),
  );

export const folded = (title, ...children) =>
  html("details", html("summary", title), html("div.stack", children));
