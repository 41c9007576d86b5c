// Shows the page that the address names, and keeps it fresh.
//
// A page is a function that returns { node, refresh }. It is shown once `refresh` has first filled it.

import { forgetKey, hasKey, setKey } from "./api.js";
import { empty, html } from "./dom.js";
import { jobPage } from "./job.js";
import { newJobPage } from "./new-job.js";
import { overviewPage } from "./overview.js";

const REFRESH_MILLISECONDS = 1500;
const main = document.querySelector("main");
const problem = document.querySelector("#problem");
const forgetButton = document.querySelector("#forget-key");
let current;

function choosePage() {
  const [, name, id] = location.hash.match(/^#\/(\w+)(?:\/(\w+))?$/) ?? [];
  if (name === "jobs" && id) return jobPage(id);
  return name === "new" ? newJobPage() : overviewPage(name === "after" ? id : undefined);
}

async function open() {
  const page = (current = choosePage());
  forgetButton.hidden = !hasKey();
  while (page === current) {
    const error = await page.refresh().catch((error) => error);
    if (page !== current) return;
    problem.hidden = true;
    if (error?.status === 401) return main.replaceChildren(keyForm());
    if (error?.status === 404) return main.replaceChildren(empty(error.message));
    if (error) Object.assign(problem, { hidden: false, textContent: `${error.message} Trying again.` });
    else if (!page.node.isConnected) main.replaceChildren(page.node);
    do await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    while (document.hidden);
  }
}

function keyForm() {
  const input = html("input", {
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autofocus: true,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    setKey(input.value.trim());
    open();
  };
  return html(
    "form.card.narrow",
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
  );
}

forgetButton.onclick = () => {
  forgetKey();
  open();
};
addEventListener("hashchange", open);
open();
