// Starts jobs so that pressing a button again never makes a second one by accident.

import { Refusal, call, patience } from "./api.js";

// `crypto.randomUUID` is missing where the dashboard is served without TLS.
export const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

// The reply to an earlier press was lost, that press made `jobId`, and the request has changed since.
export class AlreadyStarted extends Error {
  constructor(jobId) {
    super("Your earlier press did start a job, with the options that the form had then.");
    this.jobId = jobId;
  }
}

// One idempotency key serves until it is known to have made a job, and then for as long as the request is the same.
export function starter() {
  let [key, sent, made] = [randomId() + randomId(), null, false];

  async function start(path, body) {
    const text = JSON.stringify(body);
    if (made && text !== sent) [key, made] = [randomId() + randomId(), false];
    sent = text;
    try {
      const job = await call("POST", path, body, { headers: { "Idempotency-Key": key }, signal: patience() });
      made = true;
      return job;
    } catch (error) {
      if (!(error instanceof Refusal))
        throw new Error(`${error.message} The job may have started. Press again: that makes no second one.`);
      if (error.code !== "idempotency_key_reused") throw error;
      [sent, made] = [null, true];
      throw new AlreadyStarted(error.message.match(/batch_\w+/)[0]);
    }
  }

  return {
    start,
    // From now on, the same request is meant as a new job, unless its reply is still missing.
    reset: () => made && (sent = null),
  };
}
