// Calls to the API. The key stays in this tab's session storage, and travels only as a header.

const KEY = `batchyard-key ${location.pathname}`; // a proxy may serve several services from one origin
const PATIENCE_MILLISECONDS = 60_000;
const UPLOAD_SECONDS = 30 * 86_400; // a job keeps its own rows, and the dashboard has no list of files
const SILENCE = "The service does not answer.";

export const hasKey = () => KEY in sessionStorage;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

// The service said no, so it did nothing. After any other error, it may or may not have acted.
export class Refusal extends Error {
  constructor(status, { message, code, param }) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

// A whole number that JavaScript would round becomes a `JSON.rawJSON`, which `JSON.stringify` writes exactly.
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? JSON.rawJSON(context.source)
      : value,
  );

const credentials = () => (hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {});

function silence() {
  throw new Error(SILENCE);
}

// A proxy answers for a service that is away, and not in our envelope.
async function failure(response, sent) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (status >= 500) return new Error(error?.message ?? SILENCE);
  if (status === 401) {
    if (sent.Authorization === credentials().Authorization) dispatchEvent(new Event("keyrefused"));
    return new Refusal(status, { message: "The API key was refused. Try again with the new one." });
  }
  const message =
    status === 413 ? "This is too large for the service's proxy." : `The service answered ${status}.`;
  return new Refusal(status, error?.message ? error : { message });
}

async function send(method, path, body, options = {}) {
  const headers = {
    ...credentials(),
    ...(body && { "Content-Type": "application/json" }),
    ...options.headers,
  };
  const request = { ...options, method, headers, body: body && JSON.stringify(body) };
  const response = await fetch(`v1/${path}`, request).catch(silence);
  if (!response.ok) throw await failure(response, headers);
  return response;
}

// `options` are those of `fetch`.
export async function call(method, path, body, options) {
  const response = await send(method, path, body, options);
  return response.text().then(parseJson).catch(silence);
}

export const patience = () => AbortSignal.timeout(PATIENCE_MILLISECONDS);

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return call("GET", `${path}?${new URLSearchParams(given)}`, undefined, { signal: patience() });
}

let knownSchemas;

// Those of the OpenAPI document.
export const schemas = async () => (knownSchemas ??= (await get("../openapi.json")).components.schemas);

export const blob = async (path) => (await send("GET", path)).blob().catch(silence);

// Not with `fetch`, which cannot tell how many bytes it has sent.
export async function upload(file, onProgress, signal) {
  const [request, form, headers] = [new XMLHttpRequest(), new FormData(), credentials()];
  form.set("purpose", "batch");
  form.set("expires_after[seconds]", UPLOAD_SECONDS);
  form.set("file", file);
  request.open("POST", "v1/files");
  for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
  request.upload.onprogress = ({ loaded, total }) => onProgress((file.size * loaded) / total);
  signal.onabort = () => request.abort();
  await new Promise((resolve) => Object.assign(request, { onloadend: resolve }).send(form));
  if (!request.status) silence();
  const response = new Response(request.response, { status: request.status });
  if (!response.ok) throw await failure(response, headers);
  return response.json().catch(silence);
}

// A plain link streams to disk but cannot carry a key, so with one the browser buffers the file first.
export async function download(path, name) {
  const href = hasKey() ? URL.createObjectURL(await blob(path)) : `v1/${path}`;
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
