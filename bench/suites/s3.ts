import assert from "node:assert/strict";
import { convert } from "../../src/index.ts";
import { BUCKET, environmentFor, startProxy, startS3 } from "../../test/s3/server.ts";
import { start } from "../../test/support/cli.ts";
import type { Contender, Job } from "../harness/job.ts";
import { holdsWorkload, W1 } from "../harness/workloads.ts";

const URL = `s3://${BUCKET}/W1`;
let server: ReturnType<typeof startS3> | undefined;

async function serve(source: string): ReturnType<typeof startS3> {
  const started = await startS3();
  await convert(source, URL, { to: "dcp" });
  return started;
}

/** Both sides go through the proxy, so that only the delay differs. */
function reading(name: string, delay: number): Contender {
  return {
    name,
    async run({ source, output }) {
      server ??= serve(source);
      const proxy = await startProxy((await server).endpoint, { delay });
      const began = performance.now();
      const { status, stderr } = await start(
        ["convert", URL, output, "--to", "safetensors", "--no-sync"],
        environmentFor(proxy.endpoint),
      ).ended;
      const seconds = (performance.now() - began) / 1000;
      proxy.stop();
      assert(status === 0, stderr);
      return { seconds };
    },
  };
}

export default [
  {
    name: "W1 from S3, with 30 ms added to each request",
    input: W1,
    ours: reading("restitch", 30),
    against: [{ peer: reading("no delay", 0), atMost: 1.43 }],
    maxRuns: 2,
    check: holdsWorkload("safetensors"),
    cleanUp: async () => (await server)?.stop(),
  },
] satisfies Job[];
