import assert from "node:assert/strict";
import { writeMegatronTorch } from "../../src/formats/megatron/write-ranks.ts";
import { convert, cp } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";
import { hashesOf, noisyRun, saveRun } from "../harness/megatron-run.ts";

const [HIDDEN, FFN, HEADS, GROUPS, VOCABULARY, LAYERS] = [1536, 4096, 16, 4, 15872, 4];

function llamaShapes(): [string, number[]][] {
  const layer = {
    "self_attention.linear_proj.weight": [HIDDEN, HIDDEN],
    "self_attention.linear_qkv.layer_norm_weight": [HIDDEN],
    "self_attention.linear_qkv.weight": [((HEADS + 2 * GROUPS) * HIDDEN) / HEADS, HIDDEN],
    "mlp.linear_fc1.layer_norm_weight": [HIDDEN],
    "mlp.linear_fc1.weight": [2 * FFN, HIDDEN],
    "mlp.linear_fc2.weight": [HIDDEN, FFN],
  };
  const layers = Array.from({ length: LAYERS }, (_, at) =>
    Object.entries(layer).map(([name, shape]): [string, number[]] => [`decoder.layers.${at}.${name}`, shape]),
  );
  return [
    ["embedding.word_embeddings.weight", [VOCABULARY, HIDDEN]],
    ...layers.flat(),
    ["decoder.final_layernorm.weight", [HIDDEN]],
    ["output_layer.weight", [VOCABULARY, HIDDEN]],
  ];
}

/** A Llama of 148 million parameters with its distributed optimizer: 2.07 GB of per-rank files at TP 2 and PP 2. */
const TP2_PP2: Input = {
  name: "megatron-tp2-pp2",
  make(folder) {
    const args = { num_layers: LAYERS, hidden_size: HIDDEN, num_attention_heads: HEADS };
    return saveRun(folder, writeMegatronTorch, noisyRun(llamaShapes(), args), { tp: 2, pp: 2 });
  },
};

export default ["megatron", "megatron-torch"].map((to) => ({
  name: `TP2 PP2 to TP4 PP1 as ${to}`,
  input: TP2_PP2,
  ours: convert("--to", to, "--tp", "4", "--pp", "1"),
  against: [{ peer: cp, atMost: 1.5 }],
  peakMegabytes: 200,
  check: async ({ source, output }) => assert.deepEqual(hashesOf(output), hashesOf(source)),
})) satisfies Job[];
