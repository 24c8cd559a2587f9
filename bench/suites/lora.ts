import path from "node:path";
import { cp, python, restitch } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const lora = python("lora_merge.py");
const FLAGS = ["--no-sync", "--to", "hf", "--merge-lora"];

export default [
  {
    name: "W1 in bfloat16, merging a rank-16 LoRA",
    input: { name: "W1-lora", make: (folder) => lora.call("make", { folder }) },
    ours: restitch(({ folder, source, output }) => ["convert", source, output, ...FLAGS, path.join(folder, "adapter")]),
    against: [{ peer: cp }, { peer: lora.peer("peft's load, merge and save", "merge"), speedup: 2 }],
    peakMegabytes: 200,
    check: ({ source, output }) => lora.call("check", { source, output }),
  },
] satisfies Job[];
