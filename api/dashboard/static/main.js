// Shows the page that the address names, and keeps it fresh.
//
// A page is a function that returns { node, refresh }, and perhaps `leave`. It is shown once `refresh` has
// first filled it.

import { forgetKey, hasKey, setKey } from "./api.js";
import { empty, html, waiting } from "./dom.js";
import { jobPage } from "./job.js";
import { newJobPage } from "./new-job.js";
import { overviewPage } from "./overview.js";

const REFRESH_MILLISECONDS = 1500;
const SLOW_MILLISECONDS = 3000;
const main = document.querySelector("main");
const problem = document.querySelector("#problem");
const forgetButton = document.querySelector("#forget-key");
let page;
let turn = 0; // a loop of `follow` ends when this moves on

function choosePage() {
  const [, name, id] = location.hash.match(/^#\/(\w+)(?:\/([\w-]+))?(?:\?.*)?$/) ?? [];
  if (name === "jobs" && id) return jobPage(id);
  if (name === "new" || (id && (name === "again" || name === "retry"))) return newJobPage(name, id);
  return overviewPage(name === "after" ? id : undefined);
}

function open() {
  page?.leave?.();
  page = choosePage();
  follow();
}

function report(tone, text) {
  Object.assign(problem, { hidden: !text, className: `notice ${tone}` });
  if (problem.textContent !== text) problem.textContent = text;
}

function show(node) {
  report("", "");
  main.replaceChildren(node);
  forgetButton.hidden = !hasKey();
  scrollTo(0, 0);
}

async function follow() {
  const mine = ++turn;
  document.title = "batchyard";
  show(waiting("Loading…"));
  while (mine === turn) {
    const warn = () =>
      mine === turn && problem.hidden && report("warn", "The service is slow to answer. Waiting…");
    const slow = setTimeout(warn, SLOW_MILLISECONDS);
    const error = await page.refresh().catch((error) => error);
    clearTimeout(slow);
    if (mine !== turn) return;
    if (error?.status === 404)
      return show(empty(error.message, " ", html("a.link", { href: "#/" }, "All jobs")));
    report("bad", error ? `${error.message} Trying again.` : "");
    if (!error && !page.node.isConnected) {
      show(page.node);
      scrollTo(0, history.state?.scroll ?? 0);
    }
    do await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    while (document.hidden);
  }
}

// The page waits behind it, with whatever was typed there.
function askForKey() {
  if (main.querySelector("form.key")) return;
  turn++;
  const input = html("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    setKey(input.value.trim());
    follow();
  };
  show(
    html(
      "form.card.narrow.key",
      { onsubmit },
      html("h1", "This service needs an API key"),
      hasKey() && html("p.notice.bad", { role: "alert" }, "That key is unknown or revoked."),
      html("label", "API key", input),
      html(
        "small",
        "Its operator makes one with ",
        html("code", "batchyard keys create NAME"),
        ". This tab keeps it until you close it.",
      ),
      html("div", html("button.primary", "Continue")),
    ),
  );
  input.focus();
}

forgetButton.onclick = () => {
  forgetKey();
  location.reload(); // which also forgets what was typed and fetched
};
// A link opens its page at the top, and Back returns to the link. The browser would scroll before a page fills.
history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => {
  if (target.closest?.("a[href^='#']")) history.replaceState({ scroll: scrollY }, "");
});
addEventListener("keyrefused", askForKey);
addEventListener("hashchange", open);
open();
