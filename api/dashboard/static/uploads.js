// The files of a new job. They are uploaded as soon as they are chosen, so that the form can show their rows.

import { call, get, upload } from "./api.js";
import { html, update } from "./dom.js";
import { Mistake } from "./fields.js";
import { plural } from "./format.js";

const FORMATS =
  "Choose or drop JSONL, JSON, CSV, TSV, xlsx, Parquet or Arrow, perhaps .gz or .zst. Several files make one job.";

const size = (bytes) => {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["bytes", "kB", "MB", "GB"][power]}`;
};

const bytesOf = (files) => files.reduce((sum, file) => sum + file.size, 0);

// `onChange` is called when the input is there, and when it is there no more.
export function uploads(onChange) {
  const control = html("input", { type: "file", id: "file", multiple: true, onchange: choose });
  const status = html("div.stack.close");
  const node = html("div.field", html("label", { for: control.id }, "File"), control, status);
  // `input` names the rows in a request, once the service has them. Until then, `sending` promises it.
  let chosen = { files: [], ids: [] };
  const say = (...nodes) => update(status, ...nodes);
  say(html("small", FORMATS));

  function choose() {
    if (!control.files.length) return;
    chosen.stop?.abort();
    if (!chosen.used) for (const id of chosen.ids) call("DELETE", `files/${id}`).catch(() => {}); // or it expires
    const files = [...control.files].sort((a, b) => (a.name > b.name) - (a.name < b.name));
    const title =
      files.length > 1 ? `${files[0].name} and ${plural(files.length - 1, "other")}` : files[0].name;
    chosen = { files, ids: [], title, bytes: bytesOf(files), stop: new AbortController() };
    control.value = ""; // or choosing the same file, once it is mended, would be no change
    onChange();
    ready().catch(() => {}); // `send` has shown it
  }

  async function send(own) {
    const showProgress = (bytes) => {
      const done = bytesOf(own.files.slice(0, own.ids.length)) + bytes;
      const width = `${(100 * done) / (own.bytes || 1)}%`;
      say(
        html("div.bar", html("div.busy", { style: { width } })),
        html("small", { role: "status" }, `Uploading ${own.title}: ${size(done)} of ${size(own.bytes)}…`),
      );
    };
    try {
      showProgress(0);
      for (const file of own.files.slice(own.ids.length))
        own.ids.push((await upload(file, showProgress, own.stop.signal)).id);
    } catch (error) {
      if (own !== chosen) throw new Mistake("The file was changed while it was being uploaded.", control);
      const again = html(
        "button",
        { type: "button", onclick: () => ready().catch(() => {}) },
        "Upload again",
      );
      say(
        html(
          "p.notice.bad.row.apart",
          html("span", `${own.title} was not uploaded. ${error.message}`),
          again,
        ),
      );
      throw error;
    }
    own.input = own.ids.length > 1 ? { input_file_ids: own.ids } : { input_file_id: own.ids[0] };
    say(html("small", `${own.title} is uploaded: ${size(own.bytes)}.`));
    onChange();
    return own.input;
  }

  // Waits for the upload, and tries a failed one again.
  async function ready() {
    const own = chosen;
    if (own.input) return own.input;
    if (!own.files.length) throw new Mistake("Choose a file.", control);
    return (own.sending ??= send(own).finally(() => (own.sending = null)));
  }

  // Whether `error` says that the service has the file no more, or not for the key that is now in use.
  function recover(error) {
    const isLost = error.code === "file_not_found" && chosen.ids.some((id) => error.message.includes(id));
    if (isLost) lose();
    return isLost;
  }

  function lose() {
    Object.assign(chosen, { input: null, ids: [], used: false });
    if (chosen.files.length) return ready().catch(() => {});
    say(
      html("p.notice.warn", "The service does not keep this job's rows as one file. Choose the file to run."),
    );
  }

  async function takeOver(job) {
    const missing = (error) => (error.status === 404 ? null : Promise.reject(error));
    const file = job.input_file_id && (await get(`files/${job.input_file_id}`).catch(missing));
    if (!file && !job.input_url) return lose();
    const input = file ? { input_file_id: file.id } : { input_url: job.input_url };
    chosen = {
      files: [],
      ids: file ? [file.id] : [],
      used: true,
      input,
      title: file?.filename ?? job.input_url,
    };
    say(
      html("small", "It runs on ", html("strong", chosen.title), " again, unless you choose another file."),
    );
  }

  return { node, ready, recover, takeOver, chosen: () => chosen, keep: () => (chosen.used = true) };
}
