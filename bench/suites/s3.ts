import assert from "node:assert/strict";
import { BUCKET, environmentFor, installed, startProxy, startS3 } from "../../test/s3/server.ts";
import { start } from "../../test/support/cli.ts";
import { restitch, timeProcess } from "../harness/contenders.ts";
import type { Contender, Job, Paths, Sample } from "../harness/job.ts";
import { holdsWorkload, W1 } from "../harness/workloads.ts";

const [STORED, WRITTEN] = ["W1", "written"].map((key) => `s3://${BUCKET}/${key}`);
const TO_SAFETENSORS = ["--to", "safetensors", "--no-sync"];
let server: ReturnType<typeof startS3> | undefined;

/** Starting the server also points this process's environment at it. */
async function serve(): Promise<string> {
  server ??= startS3();
  return (await server).endpoint;
}

async function stopServer(): Promise<void> {
  await (await server)?.stop();
  server = undefined;
}

function s5cmd(endpoint: string, ...args: string[]): Sample {
  return timeProcess(installed("s5cmd", "2.3.0"), ["--endpoint-url", endpoint, "--log", "error", ...args]);
}

/** A contender that finds the source's own files at `STORED`. */
function reading(name: string, run: (endpoint: string, paths: Paths) => Sample | Promise<Sample>): Contender {
  return {
    name,
    async run(paths) {
      if (!server) s5cmd(await serve(), "cp", `${paths.source}/`, `${STORED}/`);
      return run(await serve(), paths);
    },
  };
}

/** Both sides go through the proxy, so that only the delay differs. */
const delayed = (name: string, delay: number): Contender =>
  reading(name, async (endpoint, { output }) => {
    const proxy = await startProxy(endpoint, { delay });
    const began = performance.now();
    const job = start(["convert", STORED, output, ...TO_SAFETENSORS], environmentFor(proxy.endpoint));
    const { status, stderr } = await job.ended;
    const seconds = (performance.now() - began) / 1000;
    proxy.stop();
    assert(status === 0, stderr);
    return { seconds };
  });

function download(name: string, flags: string[], atMost?: number): Job {
  const ours = restitch(({ output }) => ["convert", STORED, output, ...TO_SAFETENSORS, ...flags]);
  const peer = reading("s5cmd", (endpoint, { output }) => s5cmd(endpoint, "cp", `${STORED}/*`, `${output}/`));
  return {
    name,
    input: W1,
    ours: reading("restitch", (_, paths) => ours.run(paths)),
    against: [{ peer, atMost }],
    maxRuns: 5,
    check: holdsWorkload("safetensors"),
    cleanUp: stopServer,
  };
}

const upload = restitch(({ source }) => ["convert", source, `${WRITTEN}/ours`, ...TO_SAFETENSORS, "--overwrite"]);

export default [
  download("W1 from S3", [], 2),
  download("W1 from S3, on one thread", ["--threads", "1"]),
  {
    name: "W1 to S3",
    input: W1,
    ours: { name: "restitch", run: (paths) => serve().then(() => upload.run(paths)) },
    against: [
      {
        peer: {
          name: "s5cmd",
          run: async ({ source }) => s5cmd(await serve(), "cp", `${source}/`, `${WRITTEN}/peer/`),
        },
        atMost: 1.15,
      },
    ],
    maxRuns: 3,
    async check(paths) {
      s5cmd(await serve(), "cp", `${WRITTEN}/ours`, paths.output);
      await holdsWorkload("safetensors")(paths);
    },
    cleanUp: stopServer,
  },
  {
    name: "W1 from S3, with 30 ms added to each request",
    input: W1,
    ours: delayed("restitch", 30),
    against: [{ peer: delayed("no delay", 0), atMost: 1.43 }],
    maxRuns: 2,
    check: holdsWorkload("safetensors"),
    cleanUp: stopServer,
  },
] satisfies Job[];
