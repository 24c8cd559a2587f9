import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { restitch as runCli } from "../../test/support/cli.ts";
import { restitch, timeProcess } from "../harness/contenders.ts";
import type { Contender, Input, Job, Paths } from "../harness/job.ts";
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

const verifying = (name: string, atMost: number, ...flags: string[]): Job => ({
  name,
  input: W1,
  ours: restitch(({ source }) => ["verify", source, "--json", ...flags]),
  against: [{ peer: cat, atMost }],
  peakMegabytes: 150,
  check: async (_, { stdout }) => assert.ok(JSON.parse(stdout).checksummedBytes > 1.9e9),
});

const [OLDER, NEWER, TRACKER] = ["iter_0000001", "iter_0000002", "latest_checkpointed_iteration.txt"];

/** A run folder at `output` with two steps, both made of hard links to the source's files. */
function makeRun({ source, output }: Paths): void {
  for (const step of [OLDER, NEWER]) {
    fs.mkdirSync(path.join(output, step), { recursive: true });
    for (const name of fs.readdirSync(source)) fs.linkSync(path.join(source, name), path.join(output, step, name));
  }
  fs.writeFileSync(path.join(output, TRACKER), "2");
}

export default [
  verifying("verify W1", 2),
  verifying("verify W1 with --no-values", 1.8, "--no-values"),
  {
    name: "prune's check of W1",
    input: W1,
    ours: {
      name: "restitch",
      async run(paths) {
        makeRun(paths);
        return restitch(({ output }) => ["prune", output, "--keep", "1"]).run(paths);
      },
    },
    against: [{ peer: cat, atMost: 2 }],
    peakMegabytes: 150,
    check: async ({ output }) => assert.deepEqual(fs.readdirSync(output).sort(), [NEWER, TRACKER]),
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
