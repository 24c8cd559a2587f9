import path from "node:path";
import { cp, python, restitch } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const lora = python("lora_merge.py");
const FLAGS = ["--no-sync", "--to", "hf", "--merge-lora"];

const job = (name: string, input: string, make: string, speedup: number, peakMegabytes: number): Job => ({
  name,
  input: { name: input, make: (folder) => lora.call(make, { folder }) },
  ours: restitch(({ folder, source, output }) => ["convert", source, output, ...FLAGS, path.join(folder, "adapter")]),
  against: [{ peer: cp }, { peer: lora.peer("peft's load, merge and save", "merge"), speedup }],
  peakMegabytes,
  check: ({ source, output }) => lora.call("check", { source, output }),
});

export default [
  job("W1 in bfloat16, merging a rank-16 LoRA", "W1-lora", "make", 2, 200),
  job("A mixture of experts in bfloat16, merging a rank-16 LoRA", "experts-lora", "make_experts", 5, 150),
] satisfies Job[];
