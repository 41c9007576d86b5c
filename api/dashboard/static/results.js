// The table of a job's results, in input order. It holds one page, however many rows there are.

import { get } from "./api.js";
import { empty, html, update } from "./dom.js";
import { count, plural } from "./format.js";
import { endedAt, rowsDone } from "./progress.js";
import { rowDialog } from "./row.js";
import { sheet } from "./sheet.js";
import { LAST, addressOf, readPage, viewIn } from "./view.js";

const PAGE_ROWS = 25;

export function resultsTable(id) {
  let view = viewIn(location.hash);
  let job, glance, mended, page, pageKey, sought;
  let [causes, turn, paused] = [[], 0, false];
  let arriving = Object.keys(view).length > 0 && history.state?.scroll == null; // by a link to some rows

  const dialog = rowDialog(id, go);
  const [filters, notes, grid] = [html("div.filters"), html("div.stack"), html("div.sheet", { tabindex: 0 })];
  const [range, moreColumns] = [
    html("span.muted", { role: "status" }),
    html("span", ", with all its columns"),
  ];
  const legend = html(
    "small",
    html("strong", "Row"),
    " counts from 0, and is ",
    html("code", "index"),
    " in downloads. ",
    html("strong", "Line"),
    " is the row's place in your file, which messages name: it counts from 1, with any header and blank lines. Click a row to read it whole",
    moreColumns,
    ".",
  );
  const pause = html("button", { onclick: togglePause }, "Pause");
  const unit = html("select", { "aria-label": "Go by" }, html("option", "row"), html("option", "line"));
  const number = html("input", {
    "aria-label": "Go to",
    inputmode: "numeric",
    required: true,
    pattern: "\\s*[\\d,]+\\s*",
  });
  const move = (label, bounds) =>
    html("button", { onclick: () => go({ show: view.show, like: view.like, ...bounds() }) }, label);
  const pager = [
    move("First", () => ({})),
    move("Previous", () => ({ to: page.rows[0].index - 1 })),
    move("Next", () => ({ from: page.rows.at(-1).index + 1 })),
    move("Last", () => ({ to: LAST })),
  ];
  const problem = html("p.notice.warn", { role: "alert", hidden: true });
  const node = html(
    "section.card.reader",
    html(
      "div.row.apart",
      html("div.row", html("h2", "Results"), filters, pause),
      html(
        "form.row.jump",
        { onsubmit: jump },
        html("span.muted", "Go to"),
        unit,
        number,
        html("button", "Go"),
      ),
    ),
    problem,
    notes,
    html("div", grid, legend, html("div.row.apart.pager", range, html("div.row", pager))),
    dialog.node,
  );

  // A click anywhere on a row opens it, unless it was to select text.
  grid.onclick = ({ target }) => {
    const row = target.closest("tr[data-index]");
    if (row && !target.closest("a") && getSelection().isCollapsed)
      go({ ...view, row: Number(row.dataset.index) });
  };

  function togglePause() {
    paused = !paused;
    pause.textContent = paused ? "Resume" : "Pause";
    if (!paused) go(view);
  }

  function say(text) {
    Object.assign(problem, { hidden: !text, textContent: text });
  }

  async function jump(event) {
    event.preventDefault();
    const wanted = Math.min(Number(number.value.replaceAll(",", "")), LAST);
    try {
      const index = unit.value === "row" ? wanted : (await get(`dashboard/jobs/${id}/lines/${wanted}`)).index;
      await go({ from: index }, index);
      if (
        unit.value === "line" &&
        !page.later &&
        page.rows.at(-1)?.index === index &&
        page.rows.at(-1).line < wanted
      )
        say(`No row starts after line ${count(page.rows.at(-1).line)}.`);
    } catch (error) {
      say(error.message);
    }
  }

  // Shows another view, at the user's wish. `index` is a row to point out.
  async function go(next, index) {
    const paging = (each) => JSON.stringify([each.show, each.like, each.from, each.to]);
    const moved = paging(next) !== paging(view) || (next.row == null && view.row == null);
    [view, sought] = [next, moved ? index : sought];
    history.replaceState(history.state, "", addressOf(id, view));
    dialog.show(view);
    say("");
    if (!moved) return;
    grid.ariaBusy = true;
    await read().catch((error) => say(error.message));
    const top = node.getBoundingClientRect().top;
    if (top < 0 || top > innerHeight / 2) node.scrollIntoView();
    if (index != null && !page.rows.some((row) => row.index === index)) {
      const why = endedAt(job) ? "is not in this job" : "has no result yet, or is not in this job";
      say(`Row ${count(index)} ${why}. These are the nearest.`);
    }
  }

  async function read() {
    const [mine, key] = [++turn, keyOf(job)];
    pageKey = null;
    try {
      const found = await readPage(id, view, PAGE_ROWS);
      if (mine !== turn) return;
      [page, pageKey] = [found, key];
      draw();
    } finally {
      if (mine === turn) grid.ariaBusy = false;
    }
  }

  function draw() {
    if (!page) return;
    const { rows, earlier, later } = page;
    const tabs = tabsOf(job, glance, view);
    const tab = ({ show, name, size }) =>
      html(
        "a",
        { href: addressOf(id, { show }), "aria-current": show === view.show && view.like == null && "true" },
        size == null ? name : `${name} ${count(size)}`,
      );
    update(filters, tabs.map(tab));
    const cause = causes.find((each) => each.index === view.like);
    const size = view.like == null ? tabs.find(({ show }) => show === view.show).size : cause?.count;
    update(
      notes,
      view.like != null && html("p.muted", `Only the rows that failed as row ${count(view.like)} did.`),
    );
    update(
      grid,
      rows.length
        ? sheet(id, view, page, sought)
        : empty(endedAt(job) ? "No such rows." : "No such rows yet."),
    );
    [legend.hidden, moreColumns.hidden] = [!rows.length, !page.more_columns];
    range.textContent = rows.length
      ? `Row ${count(rows[0].index)} to ${count(rows.at(-1).index)}${size == null ? "" : ` · ${count(rows.length)} of ${plural(size, "row")}`}`
      : "";
    pager.forEach((button, at) =>
      Object.assign(button, { disabled: !(at < 2 ? earlier : later), hidden: !earlier && !later }),
    );
    pause.hidden = Boolean(endedAt(job)) && !paused;
    unit.options[1].disabled = glance?.files > 1;
  }

  const keyOf = (job) => `${job.status} ${rowsDone(job)} ${mended}`;

  // The table follows the job, but stands still under an open row.
  async function follow(latest, mendedRows) {
    [job, mended] = [latest, mendedRows];
    const still = page && (paused || view.row != null || grid.ariaBusy === "true");
    if (pageKey !== keyOf(job) && !still) await read();
    setTimeout(() => {
      if (node.isConnected && arriving) node.scrollIntoView();
      arriving &&= !node.isConnected;
      dialog.show(view);
    }); // by then the page is on show
  }

  function annotate(...summaries) {
    [glance, causes] = summaries;
    draw();
  }

  return { node, follow, annotate, go };
}

function tabsOf(job, glance, view) {
  const { total, completed, failed } = job.request_counts;
  const all = job.status === "cancelled" || job.status === "expired" ? total : rowsDone(job);
  const tabs = [
    { name: endedAt(job) ? "All" : "Finished", size: all },
    { show: "succeeded", name: "Succeeded", size: completed },
    { show: "failed", name: "Failed", size: failed },
    { show: "cut", name: "Cut", size: glance?.cut },
  ];
  const useful = ({ show, size }) => size > 0 && (show !== "succeeded" || size < all);
  return tabs.filter((tab) => !tab.show || tab.show === view.show || useful(tab));
}
