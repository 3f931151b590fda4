// A meshd client in JSON, on the official NATS client. docs/protocol.md describes each request.

import { createHash, randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, RequestError, TimeoutError } from "@nats-io/transport-node";

// Either fits a message of 1 MB, the second as base64.
const INPUT_BYTES = 400_000;
const PIECE_BYTES = 512 * 1024;
// A dead leader never answers, so each wait is short.
const WAIT_SECONDS = 2;
const PATIENCE_SECONDS = 60;

export class Fleet {
  static async connect(env = process.env) {
    const fleet = new Fleet();
    fleet.bus = await connect({
      servers: (env.NATS_URL ?? "nats://127.0.0.1:4222").split(","),
      user: env.NATS_USER,
      pass: env.NATS_PASSWORD,
      tls: env.NATS_CA ? { caFile: env.NATS_CA } : undefined,
      maxReconnectAttempts: -1,
    });
    return fleet;
  }

  close() {
    return this.bus.close();
  }

  // Repeats the request while nobody leads.
  async call(verb, request) {
    const deadline = performance.now() + PATIENCE_SECONDS * 1000;
    for (;;) {
      const answer = await this.#ask(verb, request);
      if (!answer.error) return answer;
      if (answer.error.code !== "unavailable" || performance.now() > deadline) {
        throw Object.assign(new Error(answer.error.message), { code: answer.error.code });
      }
      await sleep(250);
    }
  }

  async #ask(verb, request) {
    const timeout = (WAIT_SECONDS + 3) * 1000;
    try {
      return (await this.bus.request(`meshd.api.${verb}`, JSON.stringify(request), { timeout })).json();
    } catch (error) {
      if (!(error instanceof RequestError || error instanceof TimeoutError)) throw error;
      return { error: { code: "unavailable", message: `no leader answers: ${error.message}` } };
    }
  }

  // Returns the id for a document's `upload`. There has to be at least one input.
  async uploadInputs(inputs) {
    const upload = randomUUID();
    for (let offset = 0, end = 0; offset < inputs.length; offset = end) {
      for (let size = 0; end < inputs.length; end++) {
        size += Buffer.byteLength(JSON.stringify(inputs[end])) + 1;
        if (size > INPUT_BYTES && end > offset) break;
      }
      await this.call("upload", { upload, offset, inputs: inputs.slice(offset, end) });
    }
    return upload;
  }

  // Returns the hash for an entry of a document's `send`. Content that the fleet has is not sent again.
  async uploadFile(content) {
    const sha256 = createHash("sha256").update(content).digest("hex");
    let { stored, offset } = await this.call("upload", { sha256 });
    while (!stored) {
      const data = content.subarray(offset, offset + PIECE_BYTES).toString("base64");
      ({ stored, offset } = await this.call("upload", { sha256, size: content.length, offset, data }));
    }
    return sha256;
  }

  // The key makes a repeated request one job.
  async submit(document) {
    return (await this.call("submit", { idempotency_key: randomUUID(), ...document })).job;
  }

  async wait(job) {
    for (;;) {
      const status = await this.call("wait", { job, timeout: WAIT_SECONDS });
      if (!["waiting", "running", "cancelling"].includes(status.state)) return status;
    }
  }

  // Each item's record, in order, as they come.
  async *results(job) {
    for (let page = {}; !page.final; ) {
      page = await this.call("results", { job, cursor: page.cursor, in_order: true, wait: WAIT_SECONDS });
      for (const record of page.records) {
        yield record.partial ? await this.#wholeRecord(job, record.index) : record;
      }
    }
  }

  async #wholeRecord(job, index) {
    let text = "";
    for (let offset = 0; offset !== null; ) {
      const piece = await this.call("record", { job, index, offset });
      text += piece.text;
      offset = piece.next;
    }
    return JSON.parse(text);
  }
}
