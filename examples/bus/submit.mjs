// Submit a command with the official Node.js client, and wait for its end.
//
//   npm ci
//   PODYARD_URL=tls://nats:4222 PODYARD_CREDS=alice/alice.nk node submit.mjs echo hello
//
// A local cluster's URL, which has a user and a password, works too.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, nkeyAuthenticator } from "@nats-io/transport-node";

const url = new URL(process.env.PODYARD_URL.split(",")[0]);
const key = process.env.PODYARD_CREDS;
const user = url.username || basename(key, ".nk");
const login = url.password
  ? { user, pass: decodeURIComponent(url.password) }
  : {
      authenticator: nkeyAuthenticator(Buffer.from(readFileSync(key, "utf8").trim())),
      tls: { caFile: join(dirname(key), "ca.pem"), handshakeFirst: true },
    };
const bus = await connect({ servers: url.host, inboxPrefix: `_INBOX.${user}`, ...login });

// A service that is starting stays silent, so a request is repeated.
async function ask(verb, body) {
  for (let tries = 1; ; tries++) {
    const reply = await bus
      .request(`podyard.v1.cmd.${user}.${verb}`, JSON.stringify(body), { timeout: 2000 })
      .then((message) => message.json())
      .catch((error) => ({ type: "Refused", code: "unavailable", message: error.message }));
    if (reply.type !== "Refused") return reply;
    if (reply.code !== "unavailable" || tries === 30) throw new Error(reply.message);
    await sleep(500);
  }
}

// With the same request_id, a repeat gives the same job.
const job = { name: "from-node", command: process.argv.slice(2) };
const { job_id } = await ask("submit", { request_id: randomUUID(), job });

// News of a change is not stored, so it only says when to ask again.
let wake;
bus.subscribe(`podyard.v1.job.${user}.${job_id}`, { callback: () => wake?.() });
let status;
while (!(status = await ask("status", { job_id })).ended_at) {
  await Promise.race([new Promise((done) => (wake = done)), sleep(5000, null, { ref: false })]);
}
console.log(job_id, status.state);
await bus.close();
process.exitCode = status.state === "completed" ? 0 : 1;
