import { python } from "./contenders.ts";
import type { Input, Paths } from "./job.ts";

const workloads = python("workloads.py");

/** A Llama of 8 layers, 1.93 GB of float32, saved as DCP by 4 ranks that each hold rows. */
export const W1: Input = { name: "W1", make: (folder) => workloads.call("llama", { folder, axis: 0 }, { ranks: 4 }) };

/** The same, with each rank holding columns. */
export const W2: Input = { name: "W2", make: (folder) => workloads.call("llama", { folder, axis: 1 }, { ranks: 4 }) };

/** 3,840 small experts saved by 16 ranks: 61,440 chunks of 4 KiB. */
export const W3: Input = { name: "W3", make: (folder) => workloads.call("experts", { folder }, { ranks: 16 }) };

export const HUGE_TENSOR: Input = {
  name: "huge-tensor",
  make: (folder) => workloads.call("huge_tensor", { folder }),
  temporary: true,
};

/** A check that the real library reads the workload's tensors, in `dtype`, from our output. */
export function holdsWorkload(format: "safetensors" | "torch" | "dcp", dtype: "float32" | "bfloat16" = "float32") {
  return ({ folder, output }: Paths) => workloads.call("check", { folder, output, format, dtype });
}
