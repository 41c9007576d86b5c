// The fields that say what a job does with its rows: from a request, and back to one.

import { html } from "./dom.js";
import { Mistake, choice, field, flag, folded, readAll, side, writeAll } from "./fields.js";
import { modelChoices } from "./models.js";
import { stageEditor } from "./stage-editor.js";

const SCHEMA_EXAMPLE =
  '{"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}';
const QUESTIONS_EXAMPLE = '{"angry": {"type": "noul", "instructions": "Is the writer angry?"}}';
const ANSWERS = [
  ["", "Free text"],
  ["labels", "One of some labels"],
  ["schema", "JSON, held to a schema"],
  ["questions", "Answers to typed questions"],
];

// Refuses to guess which of two was meant.
function joined(own, { control }, others = {}) {
  const twice = Object.keys(others).find((name) => Object.hasOwn(own, name));
  if (twice) throw new Mistake(`${twice} is given twice: it has a field of its own.`, control);
  return { ...own, ...others };
}

const some = (values) => (Object.keys(values).length ? values : undefined);

const holdsAny = (node) =>
  [...node.querySelectorAll("input, textarea")].some((each) =>
    each.type === "checkbox" ? each.checked : each.value,
  );

// A retry keeps its job's model and most options, so it shows only the others.
export function jobOptions(schemas, isRetry) {
  const runs = choice("runs", "Each row goes to", [
    ["", "One model"],
    ["stages", "Several stages, in turn"],
  ]);
  const answer = choice("answer", "Answer", ANSWERS);
  const fillsSystem = flag("fills_system", "Fill in columns there too");
  const options = {
    model: choice("model", "Model"),
    stages: stageEditor(schemas),
    template: field("text", "template", "Prompt template", {
      rows: 4,
      placeholder: "Translate into French:\n\n{text}",
      hint: "{name} stands for a column. Leave it empty if the rows hold their own prompts.",
      "data-template": "",
    }),
    input_column: field("word", "input_column", "Input column", {
      list: "columns",
      hint: "In place of a template: send this column as it is.",
    }),
    image_column: field("word", "image_column", "Image column", {
      list: "columns",
      hint: "Of image bytes or data: URLs, for a model that takes them.",
    }),
    system: field("text", "system", "System message"),
    labels: field("names", "labels", "Labels", {
      rows: 1,
      placeholder: "positive, neutral, negative",
      hint: "With commas between them, or one on each line. Each gets a probability.",
    }),
    schema: field("json", "schema", "JSON schema", {
      rows: 4,
      placeholder: SCHEMA_EXAMPLE,
      hint: "Each of its fields gets a typed column.",
    }),
    questions: field("json", "questions", "Questions", {
      rows: 4,
      placeholder: QUESTIONS_EXAMPLE,
      hint: "As JSON. Each is of the type choice, score or noul (yes or no), and gets a column.",
    }),
    chunk: field("number", "chunk", "Chunk, in tokens", { placeholder: "whole texts" }),
    overlap: field("number", "overlap", "Overlap", { placeholder: "0" }),
    pool: flag("pool", "Give one vector for each text: the mean of its chunks'"),
    name: field("word", "name", "Name", { maxlength: 512 }),
    id_column: field("word", "id_column", "Id column", {
      list: "columns",
      hint: "A row's seed then comes from its id.",
    }),
    priority: field("number", "priority", "Priority", { placeholder: "0", hint: "Higher runs first." }),
    completion_window: field("word", "completion_window", "Expire after", {
      placeholder: "never",
      hint: "Such as 30m, 24h or 7d.",
    }),
    webhook_url: field("word", "webhook_url", "Webhook URL", { placeholder: "https://" }),
  };
  const params = {
    max_tokens: field("number", "max_tokens", "Max tokens"),
    temperature: field("number", "temperature", "Temperature"),
    n: field("number", "n", "Answers a row (n)", { placeholder: "1" }),
    reward_model: choice(
      "reward_model",
      "Rank them with",
      [],
      "A reward model, which puts the best answer first.",
    ),
  };
  const otherParams = field("pairs", "params", "Parameters", {
    placeholder: "seed=7",
    hint: "Any others, with one NAME=VALUE on each line.",
  });
  const otherOptions = field("pairs", "others", "Other options", {
    placeholder: "output_column=answer",
    hint: "Any other option of a job, with one NAME=VALUE on each line.",
  });

  const columns = html("div");
  const prompt = html("div.stack", options.template.node, options.input_column.node);
  const system = html("div.stack.close", options.system.node, fillsSystem.node);
  const sampling = html(
    "div.stack",
    side(params.max_tokens, params.temperature, params.n),
    params.reward_model.node,
  );
  const chunking = html("div.stack.close", side(options.chunk, options.overlap), options.pool.node);
  const more = folded(
    "More options",
    side(options.image_column, options.id_column),
    side(options.priority, options.completion_window),
    options.webhook_url.node,
    otherOptions.node,
  );
  const answers = [options.labels, options.schema, options.questions];
  const node = html(
    "div.stack",
    side(runs, options.model),
    columns,
    options.stages.node,
    prompt,
    system,
    answer.node,
    answers.map((each) => each.node),
    sampling,
    chunking,
    otherParams.node,
    options.name.node,
    more,
  );
  runs.control.disabled = options.model.control.disabled = isRetry;
  let [models, wasRanked] = [[], false];

  function arrange() {
    const staged = runs.read() === "stages";
    const kind = staged ? null : (models.find(({ id }) => id === options.model.read())?.kind ?? "generation");
    const decides = kind === "generation" && ["labels", "questions"].includes(answer.read());
    const showIf = (shown, ...nodes) => nodes.forEach((each) => (each.hidden = !shown));
    showIf(staged, options.stages.node);
    showIf(!staged, options.model.node, prompt);
    showIf(kind === "generation" && !decides, sampling);
    showIf(!isRetry, options.name.node, more);
    showIf(!isRetry && kind === "generation", answer.node);
    showIf(!isRetry && kind === "embedding", chunking);
    showIf(!isRetry && (kind === "reward" || (kind === "generation" && !decides)), system);
    showIf(options.system.control.value, fillsSystem.node);
    showIf(isRetry ? wasRanked : params.reward_model.control.length > 1, params.reward_model.node);
    for (const each of answers) showIf(!answer.node.hidden && answer.read() === each.control.name, each.node);
    options.system.control.toggleAttribute("data-template", fillsSystem.control.checked);
  }
  node.oninput = arrange;

  function read() {
    const { system, ...request } = readAll(options);
    if (!request.model && !request.stages)
      throw new Mistake("No model is served yet.", options.model.control);
    const asked = answers.find((each) => !each.node.hidden && !each.read());
    if (asked) throw new Mistake(`Give the ${answer.read()}, or choose free text.`, asked.control);
    if (system) request[fillsSystem.read() ? "system_template" : "system"] = system;
    request.params = joined(readAll(params), otherParams, otherParams.read());
    if (request.params.reward_model) request.kind = "best_of_n";
    return joined(request, otherOptions, otherOptions.read());
  }

  function write({ params: given, system_template, ...request }) {
    wasRanked = "reward_model" in given;
    runs.write(request.stages && "stages");
    answer.write(ANSWERS.find(([name]) => request[name])?.[0]);
    fillsSystem.write(system_template);
    otherOptions.write(some(writeAll(options, { system: system_template, ...request })));
    arrange();
    otherParams.write(some(sampling.hidden ? given : writeAll(params, given)));
    more.open = holdsAny(more);
    arrange();
  }

  function offer(served) {
    models = served;
    options.model.offer(models.length ? modelChoices(models) : [["", "Waiting for a model…"]]);
    params.reward_model.offer([["", "Nothing"], ...modelChoices(models, "reward")]);
    options.stages.offer(models);
    arrange();
  }

  return { node, columns, nameControl: options.name.control, read, write, offer };
}
