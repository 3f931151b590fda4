// Sends a script to the fleet, runs it for each line of a file, and prints the outputs in order.
//
//   npm install
//   NATS_URL=nats://bus1:4222 node run.js SCRIPT LINES

import { readFile } from "node:fs/promises";
import { Fleet } from "./fleet.js";

const [script, lines] = process.argv.slice(2);
if (!lines) {
  console.error("usage: node run.js SCRIPT LINES");
  process.exit(2);
}

const fleet = await Fleet.connect();
try {
  const inputs = (await readFile(lines, "utf8")).split(/\r?\n/).filter(Boolean);
  const job = await fleet.submit({
    command: ["./script", "{}"],
    send: [{ path: "script", sha256: await fleet.uploadFile(await readFile(script)), executable: true }],
    ...(inputs.length ? { upload: await fleet.uploadInputs(inputs) } : { count: 0 }),
  });
  const status = await fleet.wait(job);
  for await (const record of fleet.results(job)) {
    if (record.ok) process.stdout.write(record.stdout ?? Buffer.from(record.stdout_base64, "base64"));
    else console.error(`item ${record.index} failed on ${record.member}: ${record.error}`);
  }
  console.error(`job ${job} is ${status.state}: ${status.succeeded} of ${status.total} succeeded`);
  process.exitCode = status.state === "done" ? 0 : 1;
} finally {
  await fleet.close();
}
