import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { restitch as runCli } from "../../test/support/cli.ts";
import { restitch, timeProcess } from "../harness/contenders.ts";
import type { Contender, Input, Job } from "../harness/job.ts";
import { W1 } from "../harness/workloads.ts";

const cat: Contender = {
  name: "`cat`",
  run: async ({ source }) => timeProcess("sh", ["-c", 'find "$0" -type f -exec cat {} + > /dev/null', source]),
};

const pairIn = (folder: string): string[] => [path.join(folder, "checkpoint"), path.join(folder, "W1.safetensors")];

/** Both forms lie in `checkpoint`, so that both are in the page cache. */
const BOTH_FORMS: Input = {
  name: "W1-and-safetensors",
  async make(folder) {
    const both = path.join(folder, "checkpoint");
    fs.mkdirSync(both);
    await W1.make(both);
    runCli("convert", ...pairIn(both));
  },
  temporary: true,
};

export default [
  {
    name: "verify W1",
    input: W1,
    ours: restitch(({ source }) => ["verify", source, "--json"]),
    against: [{ peer: cat, atMost: 2 }],
    peakMegabytes: 150,
    check: async (_, { stdout }) => assert.ok(JSON.parse(stdout).checksummedBytes > 1.9e9),
  },
  {
    name: "diff W1 against its safetensors form",
    input: BOTH_FORMS,
    ours: restitch(({ source }) => ["diff", ...pairIn(source), "--json"]),
    against: [{ peer: cat, atMost: 2 }],
    peakMegabytes: 150,
    check: async (_, { stdout }) => assert.ok(JSON.parse(stdout).compared > 70),
  },
] satisfies Job[];
