// The Python package's Checkpointer, beside torch's DCP. Peak memory is that of rank 0's sidecar.
import { fileURLToPath } from "node:url";
import { python } from "../harness/contenders.ts";
import type { Comparison, Job } from "../harness/job.ts";

const GROUP = { ranks: 2 };
const PATHS = ["../../python", "../../test/interop/python"].map((it) => fileURLToPath(new URL(it, import.meta.url)));
const module = python("python_training.py", { env: { PYTHONPATH: PATHS.join(":") } });

type Size = "large" | "small";

const peer = (name: string, call: string, size: Size) => module.peer(name, call, { size }, GROUP);

function job(name: string, size: Size, action: string, against: Comparison[]): Job {
  return {
    name: `Python on 2 ranks: ${name}`,
    input: { name: `python-${size}`, make: (folder) => module.call("make", { folder, size }, GROUP) },
    ours: {
      name: "restitch",
      run: ({ source, output }) => module.call("ours", { source, output, size, action }, GROUP),
    },
    against,
    peakMegabytes: 100,
    maxRuns: 3,
    // A load checks its tensors before it returns.
    check: async ({ output }) => action === "load" || module.call("check_saved", { output, size }, GROUP),
  };
}

export default [
  job("8 large tensors saved", "large", "save", [{ peer: peer("torch", "save", "large"), speedup: 1.2 }]),
  job("8 large tensors loaded", "large", "load", [{ peer: peer("torch", "load", "large"), speedup: 1 }]),
  job("2,000 small tensors saved", "small", "save", [{ peer: peer("torch", "save", "small"), speedup: 4 }]),
  job("2,000 small tensors loaded", "small", "load", [{ peer: peer("torch", "load", "small"), speedup: 2.5 }]),
  job("stall of a repeated async save", "large", "save_async", [
    { peer: peer("`async_save`", "async_save", "large"), speedup: 4 },
    { peer: peer("a bare copy", "bare_copy", "large"), atMost: 1.5 },
  ]),
] satisfies Job[];
