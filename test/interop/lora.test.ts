// A merged model computes what real peft computes with the adapter still apart, and peft loads what is exported.
import fs from "node:fs";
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
const EXPERTS = {
  ...LLAMA,
  model_type: "qwen3_moe",
  head_dim: 4,
  num_experts: 3,
  num_experts_per_tok: 2,
  moe_intermediate_size: 8,
};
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
  "DoRA on linear layers and the embedding": { config: LLAMA, lora: { target_modules: ["q_proj", "down_proj", "embed_tokens"], use_dora: true } },
  "DoRA on GPT-2's transposed weights": { config: GPT2, lora: { target_modules: ["c_attn", "c_proj"], fan_in_fan_out: true, use_dora: true } },
  "fused experts": { config: EXPERTS, lora: { target_modules: ["q_proj"], target_parameters: ["gate_up_proj", "down_proj"], rank_pattern: { gate_up_proj: 2 } } },
  "only square experts": { config: EXPERTS, lora: { target_modules: [], target_parameters: ["experts.gate_up_proj"] } },
  "added tokens": { config: LLAMA, lora: { target_modules: ["q_proj"], modules_to_save: ["embed_tokens", "lm_head"] }, vocabulary: 26 },
  "added tokens that are not trained": { config: TIED, lora: { target_modules: ["q_proj"] }, vocabulary: 26 },
  "added tokens under LoRA": { config: TIED, lora: { target_modules: ["q_proj", "embed_tokens"] }, vocabulary: 26 },
};

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { sync: false, ...options });
  return output;
}

test.each(Object.entries(CASES))("an adapter with %s", async (_, { config, lora, vocabulary }) => {
  const folder = scratch();
  const [base, adapter, run] = ["base", "adapter", "run"].map((name) => path.join(folder, name));
  const keywords = { folder, config, lora: { r: 4, lora_alpha: 6, ...lora }, tokens, vocabulary };
  const { plain, adapted } = await peft.call("adapt", keywords);
  if (!vocabulary) expect(distance(plain, adapted)).toBeGreaterThan(100 * TOLERANCE);

  const mergedLogits = async (source, mergeLora, allow = []) =>
    peft.call("logits", { folder: await converted(source, { to: "hf", mergeLora, allow }), tokens });
  const loadedLogits = (adapter) => peft.call("adapted_logits", { base, adapter, tokens, vocabulary });

  // Not `adapted`, since peft leaves the biases of "lora_only" out of what it saves.
  const allow = lora.bias === "lora_only" ? ["misfit"] : [];
  expect(distance(await mergedLogits(base, adapter, allow), await loadedLogits(adapter))).toBeLessThan(TOLERANCE);
  expect(distance(await mergedLogits(run, true), adapted)).toBeLessThan(TOLERANCE);
  expect(distance(await loadedLogits(await converted(run, { to: "peft", config: base })), adapted)).toBeLessThan(
    TOLERANCE,
  );
});

const VISION = {
  model_type: "clip_vision_model",
  num_hidden_layers: 1,
  hidden_size: 8,
  intermediate_size: 8,
  num_attention_heads: 2,
  image_size: 4,
  patch_size: 2,
};
const LLAVA = { model_type: "llava", text_config: LLAMA, vision_config: VISION, image_token_index: 22 };
const [CAUSAL, IMAGE_TEXT] = ["AutoModelForCausalLM", "AutoModelForImageTextToText"];

// biome-ignore format: a table
test.each([
  ["a multimodal model", LLAVA, IMAGE_TEXT, IMAGE_TEXT, { modules_to_save: ["lm_head"] }, {}],
  ["a classifier", LLAMA, CAUSAL, "AutoModelForSequenceClassification", { task_type: "SEQ_CLS" }, { num_labels: 3 }],
  ["a tagger on a tied base", TIED, CAUSAL, "AutoModelForTokenClassification", { task_type: "TOKEN_CLS" }, { num_labels: 5 }],
])("the adapter of %s merges into the class that was trained", async (_, config, base_class, trained_class, settings, keywords) => {
  const folder = scratch();
  const lora = { r: 2, lora_alpha: 4, target_modules: ["q_proj"], ...settings };
  const adapted = await peft.call("adapt_as", { folder, config, base_class, trained_class, lora, tokens, keywords });
  const merged = await converted(path.join(folder, "base"), { to: "hf", mergeLora: path.join(folder, "adapter") });
  expect(distance(await peft.call("stated_logits", { folder: merged, tokens }), adapted)).toBeLessThan(TOLERANCE);
});

test("an adapter from per-rank files keeps a weight of the base that was trained with it", async () => {
  const folder = scratch();
  const trained = await peft.call("train_with_norm", { folder, config: LLAMA, tokens });
  const adapter = await converted(path.join(folder, "run"), { to: "peft" });
  const loaded = await peft.call("adapted_logits", { base: path.join(folder, "base"), adapter, tokens });
  expect(distance(loaded, trained)).toBeLessThan(TOLERANCE);
});

const blocks = (weight_block_size, more = {}) => ({
  quantization_config: { quant_method: "fp8", weight_block_size, ...more },
});

test.each([
  ["the default blocks", { ...LLAMA, hidden_size: 256, intermediate_size: 384 }, "bfloat16", {}, 14],
  ["experts and a router", EXPERTS, "float32", blocks([4, 8]), 26],
  ["powers of two, and an uneven MLP", LLAMA, "float16", blocks([8, 8], { scale_fmt: "ue8m0" }), 8],
])("float8 with %s has the bits of transformers' own", async (_, config, dtype, settings, count) => {
  const [source, given] = [scratch(), path.join(scratch(), "config.json")];
  await peft.call("make_wide_ranging", { folder: source, config, dtype });
  const saved = JSON.parse(fs.readFileSync(path.join(source, "config.json"), "utf8"));
  fs.writeFileSync(given, JSON.stringify({ ...saved, ...settings }));
  const output = await converted(source, { to: "hf", config: given, quantize: "fp8" });
  expect(await peft.call("check_quantized", { source, output })).toBe(count);
});

test("MXFP4 is dequantized to the bits that transformers gives", async () => {
  const source = scratch();
  await peft.call("make_mxfp4", { folder: source });
  const output = path.join(scratch(), "model.safetensors");
  await convert(path.join(source, "model.safetensors"), output, { dequantize: true });
  await peft.call("check_mxfp4", { source, output: path.dirname(output) });
});
