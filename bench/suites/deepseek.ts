import assert from "node:assert/strict";
import path from "node:path";
import { writeMegatron } from "../../src/formats/megatron/write-dist.ts";
import { modelOfConfig } from "../../src/models/config.ts";
import { writeArgs } from "../../src/models/megatron/args.ts";
import { megatronShapes } from "../../src/models/megatron/weights.ts";
import { restitch } from "../../test/support/cli.ts";
import { convert, cp } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";
import { hashesOf, noisyRun, saveRun } from "../harness/megatron-run.ts";

/** The family's defaults give the rest. */
const FULL_SIZE = {
  model_type: "deepseek_v3",
  num_hidden_layers: 61,
  hidden_size: 7168,
  intermediate_size: 18432,
  num_attention_heads: 128,
  vocab_size: 129280,
};
const SMALL = {
  ...FULL_SIZE,
  num_hidden_layers: 3,
  first_k_dense_replace: 1,
  hidden_size: 1024,
  intermediate_size: 2816,
  num_attention_heads: 8,
  vocab_size: 16384,
  q_lora_rank: 384,
  kv_lora_rank: 256,
  n_routed_experts: 32,
  moe_intermediate_size: 320,
};

function runOf(config: typeof FULL_SIZE, withAdam: boolean) {
  const { architecture } = modelOfConfig(config, "config.json");
  return noisyRun(megatronShapes(architecture), writeArgs(architecture), withAdam);
}

/** 152 million parameters with Adam, as `torch_dist`: 2.1 GB. */
const EP4: Input = {
  name: "deepseek-ep4",
  make: (folder) => saveRun(folder, writeMegatron, runOf(SMALL, true), { ep: 4 }),
};

const SPARSE: Input = {
  name: "sparse-deepseek-v3",
  sparse: true,
  make: (folder) => saveRun(folder, writeMegatron, runOf(FULL_SIZE, false), { ep: 64 }, true),
};

export default [
  {
    name: "DeepSeek from EP 4 to TP 2, EP 2",
    input: EP4,
    ours: convert("--to", "megatron", "--tp", "2", "--ep", "2"),
    against: [{ peer: cp, atMost: 1.5 }],
    peakMegabytes: 150,
    check: async ({ source, output }) => assert.deepEqual(hashesOf(output), hashesOf(source)),
  },
  {
    name: "DeepSeek from EP 4 to hf",
    input: EP4,
    ours: convert("--to", "hf"),
    against: [{ peer: cp, atMost: 1.5 }],
    peakMegabytes: 150,
    async check({ source, output }) {
      const back = path.join(path.dirname(output), "back");
      restitch("convert", output, back, "--to", "megatron", "--no-sync");
      const weights = hashesOf(source).filter((line) => !line.startsWith("optimizer."));
      assert.deepEqual(hashesOf(back), weights);
    },
  },
  {
    name: "Planning DeepSeek-V3 from Megatron to hf",
    input: SPARSE,
    ours: convert("--to", "hf", "--dry-run"),
    against: [],
    peakMegabytes: 400,
    maxRuns: 1,
    check: async (_, { stdout }) => assert.match(stdout, /hf, \d+ files, 1.37 TB/),
  },
] satisfies Job[];
