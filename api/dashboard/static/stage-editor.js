// Edits a job's stages, one by one or all as JSON. The service's own schema says what each operation takes.

import { html } from "./dom.js";
import { Mistake, choice, field, folded, readAll, writeAll } from "./fields.js";
import { words } from "./format.js";
import { modelChoices } from "./models.js";

const MODEL_KINDS = { generate: "generation", decide: "generation", embed: "embedding", score: "reward" };
const TEMPLATES = ["template", "system_template", "prompt", "response", "state"];
const EXAMPLES = {
  params: "n=4\nmax_tokens=256",
  one_of: '["yes", "maybe"]',
  is_null: "true or false",
  questions: '{"clear": {"type": "noul", "instructions": "Is it clear?"}}',
};

function kindOf(name, property) {
  const types = (property.anyOf ?? [property]).map((each) => each.type).filter((type) => type !== "null");
  if (name === "params") return "pairs";
  if (name === "system" || TEMPLATES.includes(name)) return "text";
  if (types.length > 1) return "scalar";
  return { string: "word", integer: "number", number: "number", boolean: "scalar" }[types[0]] ?? "json";
}

function fieldFor(name, property) {
  if (name === "model") return choice(name, "Model", [], property.description);
  return field(kindOf(name, property), name, words(name), {
    hint: property.description,
    placeholder: EXAMPLES[name] ?? property.default,
    "data-template": TEMPLATES.includes(name) && "",
  });
}

function stageBox(op, { properties, required, description }) {
  const { op: _, ...own } = properties;
  const fields = Object.fromEntries(Object.entries(own).map(([name, each]) => [name, fieldFor(name, each)]));
  const isRare = (name) => "model" in own && !required.includes(name) && own[name].default == null;
  const nodes = (rare) =>
    Object.keys(own)
      .filter((name) => isRare(name) === rare)
      .map((name) => fields[name].node);
  const more = nodes(true).length > 0 && folded("More", nodes(true));
  const button = (act, label, sign) =>
    html("button.quiet", { type: "button", value: act, "aria-label": label }, sign);
  const node = html(
    "li.stage",
    html(
      "div.row",
      html("h3", op),
      button("up", "Move up", "↑"),
      button("down", "Move down", "↓"),
      button("remove", "Remove", "✕"),
    ),
    html("small", description.replaceAll("`", "")),
    html("div.columns", nodes(false)),
    more,
  );
  return {
    node,
    read: () => ({ op, ...readAll(fields) }),
    offer: (models) => fields.model?.offer(modelChoices(models, MODEL_KINDS[op])),
    write({ op: _, ...values }) {
      if (more) more.open = Object.keys(values).some((name) => name in own && isRare(name));
      return Object.keys(writeAll(fields, values));
    },
  };
}

// `schemas` are those of the OpenAPI document. It serves as one of the form's fields.
export function stageEditor(schemas) {
  const { mapping } = schemas.JobRequest.properties.stages.anyOf[0].items.discriminator;
  const operations = new Map(
    Object.entries(mapping).map(([op, path]) => [op, schemas[path.split("/").at(-1)]]),
  );
  const order = [...new Set([...Object.keys(MODEL_KINDS), ...operations.keys()])];
  const addButton = (op) => html("button.add", { type: "button", onclick: () => add(op) }, op);
  const adder = html("div.row.close", html("small", "Add a stage"), order.map(addButton));
  const text = field("json", "stages", "Stages, as JSON", {
    rows: 10,
    hint: "A file for --stages can hold the same.",
  });
  const list = html("ol.stack");
  const toggle = html("button", { type: "button" }, "Edit as JSON");
  const problem = html("p.notice.bad", { role: "alert", hidden: true });
  const node = html("div.stack", list, adder, text.node, problem, html("div", toggle));
  const boxes = new WeakMap();
  let models = [];
  text.node.hidden = true;

  const shown = () => [...list.children].map((each) => boxes.get(each));
  const changed = () => node.dispatchEvent(new Event("input", { bubbles: true }));
  const values = () => (text.node.hidden ? shown().map((box) => box.read()) : (text.read() ?? []));

  function boxFor(stage, place) {
    if (!operations.has(stage?.op))
      throw new Mistake(`Stage ${place + 1} needs an op: one of ${order.join(", ")}.`, text.control);
    const box = stageBox(stage.op, operations.get(stage.op));
    box.offer(models);
    const [unknown] = box.write(stage);
    if (unknown) throw new Mistake(`Stage ${place + 1} (${stage.op}) takes no ${unknown}.`, text.control);
    box.offer(models);
    boxes.set(box.node, box);
    return box.node;
  }

  function write(stages) {
    if (!Array.isArray(stages ?? [])) throw new Mistake("The stages must be a list.", text.control);
    list.replaceChildren(...(stages ?? []).map(boxFor));
  }

  function add(op) {
    list.append(boxFor({ op }));
    list.lastChild.querySelector("input, textarea").focus();
    changed();
  }

  list.onclick = ({ target }) => {
    if (!target.matches("button")) return;
    const box = target.closest("li");
    if (target.value === "up") box.previousSibling?.before(box);
    if (target.value === "down") box.nextSibling?.after(box);
    if (target.value === "remove") box.remove();
    target.focus();
    changed();
  };
  toggle.onclick = () => {
    const toText = text.node.hidden;
    try {
      (toText ? text.write : write)(values());
    } catch (error) {
      return Object.assign(problem, { hidden: false, textContent: error.message });
    }
    [problem.hidden, list.hidden, adder.hidden, text.node.hidden] = [true, toText, toText, !toText];
    toggle.textContent = toText ? "Edit one by one" : "Edit as JSON";
  };

  return {
    node,
    write,
    read() {
      const stages = values();
      if (stages.length === 0) throw new Mistake("Add a stage.");
      return stages;
    },
    offer(served) {
      models = served;
      for (const box of shown()) box.offer(models);
    },
  };
}
