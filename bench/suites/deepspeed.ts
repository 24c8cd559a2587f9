import { convert, cp, python } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";

const deepspeed = python("zero_convert.py");

/** A Llama's masters and moments, 2.0 GB, saved under ZeRO stage 3 by 4 ranks. */
const ZERO3: Input = { name: "zero3", make: (folder) => deepspeed.call("make", { folder }, { ranks: 4 }) };

export default [
  {
    name: "ZeRO-3 to hf",
    input: ZERO3,
    ours: convert("--to", "hf"),
    against: [{ peer: deepspeed.peer("`zero_to_fp32`", "to_fp32"), speedup: 4 }],
    peakMegabytes: 200,
    check: ({ folder, output }) => deepspeed.call("check", { folder, output, format: "hf" }),
  },
  {
    name: "ZeRO-3 to Universal",
    input: ZERO3,
    ours: convert("--to", "deepspeed"),
    against: [{ peer: cp }, { peer: deepspeed.peer("`ds_to_universal`", "to_universal"), speedup: 4 }],
    peakMegabytes: 200,
    check: ({ folder, output }) => deepspeed.call("check", { folder, output, format: "deepspeed" }),
  },
] satisfies Job[];
