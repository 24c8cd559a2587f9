import { convert, cp, cpAndSync, python, restitch } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";
import { HUGE_TENSOR, holdsWorkload, W1, W2, W3 } from "../harness/workloads.ts";

const peers = python("torch_convert.py");
const torch = (dtype: string) => peers.peer("torch", "to_safetensors", { dtype });

const toSafetensors = (input: Input, atMost = 1): Job => ({
  name: `${input.name} to safetensors`,
  input,
  ours: convert("--to", "safetensors"),
  against: [
    { peer: cp, atMost },
    { peer: torch("float32"), speedup: 6 },
  ],
  peakMegabytes: 100,
  check: holdsWorkload("safetensors"),
});

const toBfloat16 = (input: Input): Job => ({
  name: `${input.name} to bfloat16 safetensors`,
  input,
  ours: convert("--to", "safetensors", "--dtype", "bfloat16"),
  against: [
    { peer: cp, atMost: 1 },
    { peer: torch("bfloat16"), speedup: 3 },
  ],
  peakMegabytes: 150,
  check: holdsWorkload("safetensors", "bfloat16"),
});

export default [
  toSafetensors(W1),
  toBfloat16(W1),
  {
    name: "W1 to torch",
    input: W1,
    ours: convert("--to", "torch"),
    against: [{ peer: cp, atMost: 1.3 }],
    peakMegabytes: 150,
    check: holdsWorkload("torch"),
  },
  {
    name: "W1 to safetensors, synced",
    input: W1,
    ours: restitch(({ source, output }) => ["convert", source, output, "--to", "safetensors"]),
    against: [{ peer: cpAndSync }],
    maxRuns: 3,
    check: holdsWorkload("safetensors"),
  },
  toSafetensors(W2, 1.2),
  toBfloat16(W2),
  {
    name: "W2 to dcp on 3 ranks",
    input: W2,
    ours: convert("--to", "dcp", "--ranks", "3"),
    against: [{ peer: cp, atMost: 1.3 }],
    peakMegabytes: 150,
    check: holdsWorkload("dcp"),
  },
  { ...toSafetensors(W3), against: [{ peer: cp }, { peer: torch("float32"), speedup: 30 }], peakMegabytes: 300 },
  { ...toSafetensors(HUGE_TENSOR), name: "A 5 GiB tensor to safetensors", against: [], maxRuns: 1 },
] satisfies Job[];
