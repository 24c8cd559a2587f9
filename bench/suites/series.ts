import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { python, restitch, timeProcess } from "../harness/contenders.ts";
import type { Contender, Input, Job } from "../harness/job.ts";
import { holdsWorkload, W1 } from "../harness/workloads.ts";

const series = python("series.py");

const FOUR_STEPS: Input = {
  name: "W1-four-steps",
  async make(folder) {
    const base = path.join(folder, "base");
    fs.mkdirSync(base);
    await W1.make(base);
    await series.call("make", { folder, first: path.join(base, "checkpoint") });
    fs.rmSync(base, { recursive: true });
  },
  temporary: true,
};

const shell = (name: string, script: string): Contender => ({
  name,
  run: async ({ source, output }) => timeProcess("sh", ["-c", script, source, output]),
});
const CAT = 'find "$0" -type f -exec cat {} + > /dev/null';

export default [
  {
    name: "average of four W1s",
    input: FOUR_STEPS,
    ours: restitch(({ source, output }) => ["average", source, output, "--last=4", "--to=safetensors", "--no-sync"]),
    against: [
      { peer: shell("`cat` of all, `cp -r` of one", `${CAT} && cp -r "$0/step_4" "$1"`), atMost: 1.5 },
      { peer: series.peer("torch's load, sum and save", "average"), speedup: 5 },
    ],
    peakMegabytes: 150,
    check: holdsWorkload("safetensors"),
  },
  {
    name: "steps --stats on four W1s",
    input: FOUR_STEPS,
    ours: restitch(({ source }) => ["steps", source, "--stats", "--json"]),
    against: [{ peer: shell("`cat`", CAT), atMost: 3 }],
    peakMegabytes: 150,
    async check(_, { stdout }) {
      const { alarms, steps } = JSON.parse(stdout);
      assert.deepEqual(
        alarms.map(({ iteration, tensor }) => [iteration, tensor]),
        [[3, "model.layers.5.mlp.up_proj.weight"]],
      );
      assert.equal(steps[3].tensors.filter(({ change }) => Math.abs(change - 0.001) < 1e-5).length, 75);
    },
  },
] satisfies Job[];
