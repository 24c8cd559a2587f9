// A merged model computes what real peft computes with the adapter still apart, and peft loads what is exported.
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { scratch } from "../support/scratch.ts";
import { distance } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 1e-4;
const tokens = [[5, 1, 7, 7, 2, 9]];

const peft = pythonModule("lora.py");
afterAll(peft.close);

const LLAMA = {
  model_type: "llama",
  num_hidden_layers: 2,
  hidden_size: 16,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  intermediate_size: 20,
  vocab_size: 23,
};
const TIED = { ...LLAMA, tie_word_embeddings: true };
const GPT2 = { model_type: "gpt2", n_layer: 2, n_embd: 16, n_head: 4, n_positions: 16, vocab_size: 23 };
const PATTERNS = {
  rank_pattern: { v_proj: 2, "^model.layers.1.mlp.up_proj": 3 },
  alpha_pattern: { "layers.0.*o_proj": 1 },
};

// biome-ignore format: a table
const CASES: Record<string, { config: object; lora: object; vocabulary?: number }> = {
  "rsLoRA with rank and alpha patterns": { config: LLAMA, lora: { target_modules: "all-linear", use_rslora: true, ...PATTERNS } },
  "GPT-2's transposed weights": { config: GPT2, lora: { target_modules: ["c_attn", "c_proj", "c_fc"], fan_in_fan_out: true } },
  "only GPT-2's square weights, with no fan_in_fan_out": { config: GPT2, lora: { target_modules: ["attn.c_proj"] } },
  "the biases of adapted layers": { config: { ...LLAMA, attention_bias: true }, lora: { target_modules: ["q_proj"], bias: "lora_only" } },
  "all biases": { config: GPT2, lora: { target_modules: ["c_attn"], bias: "all" } },
  "a tied embedding and head": { config: TIED, lora: { target_modules: ["embed_tokens", "lm_head", "q_proj"] } },
  "modules_to_save on a tied head": { config: TIED, lora: { target_modules: ["q_proj"], modules_to_save: ["lm_head", "input_layernorm"] } },
  "added tokens": { config: LLAMA, lora: { target_modules: ["q_proj"], modules_to_save: ["embed_tokens", "lm_head"] }, vocabulary: 26 },
  "added tokens that are not trained": { config: TIED, lora: { target_modules: ["q_proj"] }, vocabulary: 26 },
  "added tokens under LoRA": { config: TIED, lora: { target_modules: ["q_proj", "embed_tokens"] }, vocabulary: 26 },
};

test.each(Object.entries(CASES))("an adapter with %s", async (_, { config, lora, vocabulary }) => {
  const folder = scratch();
  const [base, adapter, run] = ["base", "adapter", "run"].map((name) => path.join(folder, name));
  const keywords = { folder, config, lora: { r: 4, lora_alpha: 6, ...lora }, tokens, vocabulary };
  const { plain, adapted } = await peft.call("adapt", keywords);
  if (!vocabulary) expect(distance(plain, adapted)).toBeGreaterThan(100 * TOLERANCE);

  const converted = async (source, options) => {
    const output = path.join(scratch(), "out");
    await convert(source, output, { sync: false, ...options });
    return output;
  };
  const mergedLogits = async (source, mergeLora) =>
    peft.call("logits", { folder: await converted(source, { to: "hf", mergeLora }), tokens });
  const loadedLogits = (adapter) => peft.call("adapted_logits", { base, adapter, tokens, vocabulary });

  // Not `adapted`, since peft leaves the biases of "lora_only" out of what it saves.
  expect(distance(await mergedLogits(base, adapter), await loadedLogits(adapter))).toBeLessThan(TOLERANCE);
  expect(distance(await mergedLogits(run, true), adapted)).toBeLessThan(TOLERANCE);
  expect(distance(await loadedLogits(await converted(run, { to: "peft", config: base })), adapted)).toBeLessThan(
    TOLERANCE,
  );
});
