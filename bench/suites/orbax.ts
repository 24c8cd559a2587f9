import zlib from "node:zlib";
import { convert, cp, python } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const env = { JAX_PLATFORMS: "cpu", XLA_FLAGS: "--xla_force_host_platform_device_count=4" };
const orbax = python("orbax_convert.py", { overlay: "jax", env });
const layers = 30;
/** The targets are for a Node that has zstd built in. Others are only reported. */
const hasZstd = "createZstdDecompress" in zlib;

export default [
  {
    name: `2 GB of Orbax to safetensors, on Node ${Number.parseInt(process.versions.node, 10)}`,
    input: { name: `orbax-${layers}`, make: (folder) => orbax.call("make", { folder, layers }) },
    ours: convert("--to", "safetensors"),
    against: [
      { peer: cp },
      {
        peer: orbax.peer("Orbax's restore and save", "restore_and_save", { layers }),
        speedup: hasZstd ? 2 : undefined,
      },
    ],
    peakMegabytes: hasZstd ? 200 : undefined,
    maxRuns: hasZstd ? undefined : 2,
    check: ({ output }) => orbax.call("check", { output, layers }),
  },
] satisfies Job[];
