// Keeps the form's two views of the first rows up with what is typed: their columns, and their prompts.

import { Refusal, call } from "./api.js";
import { card, empty, html, update, waiting } from "./dom.js";
import { Mistake } from "./fields.js";
import { columnButtons, promptOf, rowsTable } from "./previews.js";

const PAUSE_MILLISECONDS = 300;

// Asks the service only when the request differs from the last that it took.
function previewer(path) {
  let last = {};
  return async (request) => {
    const text = JSON.stringify(request);
    if (text !== last.text) last = { text, preview: await call("POST", path, request) };
    return last.preview;
  };
}

// `reading` gives the request that only reads the rows, or nothing while there are none. `running` gives
// the one that runs them. Both may throw a `Mistake`.
export function firstRows({ path, reading, running, columns, recover }) {
  const [read, check] = [previewer(path), previewer(path)];
  const [table, prompt] = [html("div.stack.close"), html("div.stack.close")];
  let [place, timer, busy, restUntil, seen, shownColumns] = [0, null, false, 0, null, null];

  function showColumns(preview) {
    if (preview === shownColumns) return;
    shownColumns = preview;
    table.replaceChildren(html("div.stack.close", preview?.data.length > 0 && rowsTable(preview)));
    columns.replaceChildren(...(preview ? columnButtons(columns.closest("form"), preview.columns) : []));
  }

  function showPrompt(preview, to) {
    place = to < preview.data.length ? to : 0;
    const known = shownColumns.warnings.map(({ code }) => code);
    update(
      prompt,
      promptOf(preview, place, (next) => showPrompt(preview, next), known),
    );
  }

  function complain(node, error) {
    if (recover(error)) return changed();
    if (!(error instanceof Mistake || error instanceof Refusal) || [401, 429].includes(error.status))
      seen = null;
    update(node, html("p.notice.warn", error.message));
  }

  async function show() {
    try {
      const request = reading();
      if (request && !shownColumns) update(table, waiting("Reading its first rows…"));
      showColumns(request && (await read(request)));
    } catch (error) {
      showColumns(null);
      complain(table, error);
    }
    if (!shownColumns) return update(prompt, empty("This shows the prompts, once there are rows."));
    try {
      showPrompt(await check(running()), place);
    } catch (error) {
      complain(prompt, error);
    }
  }

  // One look at a time, and rarely at a file that is slow to open.
  async function look() {
    if (busy || seen) return;
    if (performance.now() < restUntil) return soon();
    const start = performance.now();
    [busy, seen] = [true, true];
    await show();
    [busy, restUntil] = [false, 2 * performance.now() - start];
  }

  function soon() {
    clearTimeout(timer);
    timer = setTimeout(look, PAUSE_MILLISECONDS);
  }

  function changed() {
    seen = null;
    soon();
  }

  return { table, promptCard: card("What the model gets", null, prompt), check, look, changed };
}
