// What ended after the user had moved on. It is told in a corner, and takes nobody anywhere.

import { html } from "./dom.js";

// Returns the note, which stays until it is dismissed or followed.
export function tell(tone, ...text) {
  const onclick = ({ target }) => target.closest("a, button") && note.remove();
  const note = html(`p.notice.${tone}`, { onclick }, html("span", text), html("button.quiet", "Dismiss"));
  document.querySelector("#news").append(note);
  return note;
}
