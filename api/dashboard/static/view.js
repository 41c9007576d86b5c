// Which of a job's rows are on show. It is kept in the address, so a link or a reload leads to the same ones.
//
// show: succeeded, failed or cut. like: the rows that failed as this one did.
// from, to: where the page starts, or ends. row: the one that is open.

import { get } from "./api.js";

const SHOWS = ["succeeded", "failed", "cut"];
export const LAST = 2 ** 31 - 1;

export function viewIn(address) {
  const query = new URLSearchParams(address.split("?")[1]);
  const view = SHOWS.includes(query.get("show")) ? { show: query.get("show") } : {};
  for (const name of ["like", "from", "to", "row"]) {
    if (/^\d+$/.test(query.get(name))) view[name] = Math.min(Number(query.get(name)), LAST);
  }
  return view;
}

export function addressOf(id, view = {}) {
  const query = String(new URLSearchParams(Object.entries(view).filter(([, value]) => value != null)));
  return `#/jobs/${id}${query && "?"}${query}`;
}

export const readPage = (id, { show, like, from, to }, limit) =>
  get(`dashboard/jobs/${id}/rows`, { show, like, start: to ?? from, back: to != null, limit });
