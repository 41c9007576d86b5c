// Calls to the API. The key stays in this tab's session storage, and travels only as a header.

const KEY = "batchyard-key";

export const hasKey = () => KEY in sessionStorage;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function send(method, path, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, { method, headers, body }).catch(() => {
    throw new Error("The service does not answer.");
  });
  if (response.ok) return response;
  const envelope = await response.json().catch(() => null);
  throw new Refusal(response.status, envelope?.error?.message ?? `The service answered ${response.status}.`);
}

export const call = async (method, path, body) => (await send(method, path, body)).json();

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return call("GET", `${path}?${new URLSearchParams(given)}`);
}

// A plain link streams to disk but cannot carry a key, so with one the browser buffers the file first.
export async function download(path, name) {
  const href = hasKey() ? URL.createObjectURL(await (await send("GET", path)).blob()) : `v1/${path}`;
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
