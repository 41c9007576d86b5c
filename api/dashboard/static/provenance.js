// What a job was made with, and who was told of its end.

import { call } from "./api.js";
import { badge, card, empty, html, list, table } from "./dom.js";
import { moment, plural, words } from "./format.js";

const DELIVERY_TONES = { delivered: "good", pending: "warn", failed: "bad" };

export function provenanceCard(job) {
  const code = (value) => (value ? html("code", value) : null);
  const text = (value) => value && html("div.text", value);
  const fields = (values) =>
    code(
      Object.entries(values)
        .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
        .join(" "),
    );
  const model = (label, made) =>
    made
      ? [
          [label, `${made.model} · ${made.quantize ?? made.dtype} · ${made.backend} back end`],
          ["Revision", code(made.revision)],
          ["Chat template", code(made.template_hash)],
          ["Model's defaults", fields(made.defaults)],
        ]
      : [];
  return card(
    "Provenance",
    null,
    list("facts", [
      ["Job", code(job.id)],
      ["Retry of", job.retry_of && html("a.link", { href: `#/jobs/${job.retry_of}` }, code(job.retry_of))],
      ...model("Model", job.provenance),
      ...model("Reward model", job.reward_provenance),
      ["Endpoint", code(job.endpoint)],
      ["Parameters", fields(job.params)],
      ["Input column", job.input_column],
      ["Image column", job.image_column],
      ["Template", text(job.template)],
      ["System message", text(job.system ?? job.system_template)],
      ["Schema", code(job.schema && JSON.stringify(job.schema))],
      ["Seed", code(JSON.stringify(job.seed))],
      ["Priority", job.priority || null],
      ["Expires", job.expires_at && moment(job.expires_at)],
      ["Metadata", fields(job.metadata ?? {})],
    ]),
  );
}

export function deliveriesCard(job, deliveries, button) {
  const cells = ({ id, url, event_type, status, attempts, next_attempt_at }) => {
    const last = attempts.at(-1);
    const notes = [
      event_type,
      plural(attempts.length, "attempt"),
      last && (last.error ?? `HTTP ${last.status_code}`),
    ];
    if (next_attempt_at) notes.push(`next at ${moment(next_attempt_at)}`);
    return [
      [url, html("small", notes.filter(Boolean).join(" · "))],
      badge(DELIVERY_TONES[status], words(status)),
      button("", "Replay", () => call("POST", `webhook_deliveries/${id}/replay`)),
    ];
  };
  const title = "Webhook deliveries";
  if (deliveries.length)
    return card(title, null, table("deliveries", ["Receiver", "Status", ""], deliveries.map(cells)));
  return job.webhook_url && card(title, null, empty(`${job.webhook_url} is called when the job ends.`));
}
