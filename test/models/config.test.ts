import { describe, expect, test } from "vitest";
import { dict } from "../../src/encodings/pickle/values.ts";
import { differences } from "../../src/models/architecture.ts";
import { configFor, modelOfConfig } from "../../src/models/config.ts";
import { Fields } from "../../src/models/fields.ts";
import { identify } from "../../src/models/identify.ts";
import { readArgs, writeArgs } from "../../src/models/megatron/args.ts";
import { toPlain } from "../../src/state/plain.ts";
import { Report } from "../../src/state/report.ts";
import { symbolic } from "../../src/tensor/tensor.ts";
import { CONFIGS, NEEDS_CONFIG, YARN } from "./modern-configs.ts";

const SIZES = {
  num_hidden_layers: 3,
  hidden_size: 16,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  intermediate_size: 20,
  vocab_size: 101,
};
const LLAMA3 = {
  rope_type: "llama3",
  factor: 32,
  low_freq_factor: 1,
  high_freq_factor: 4,
  original_max_position_embeddings: 8192,
};

const read = (type, fields = {}) =>
  modelOfConfig({ model_type: type, ...(type !== "gpt2" && SIZES), ...fields }, "config.json");
const argsOf = (type, fields = {}) => toPlain(dict(writeArgs(read(type, fields).architecture)), () => null) as object;
const exported = (args, rows = 128, report = new Report()) =>
  identify(new Fields(args, "run", "args."), undefined, symbolic("embedding", "float32", [rows, 16]), report);

describe("a config through Megatron's args and back", () => {
  // biome-ignore format: a table
  test.each([
    ["llama", { rope_theta: 5e5, rope_scaling: LLAMA3 }, { rotary_base: 5e5, use_rope_scaling: true, rope_scaling_factor: 32 }],
    ["llama", { rope_parameters: { ...LLAMA3, rope_theta: 5e5 } }, { rotary_base: 5e5, use_rope_scaling: true }],
    ["llama", { rope_scaling: { type: "linear", factor: 4 } }, { rotary_seq_len_interpolation_factor: 4, use_rope_scaling: false }],
    ["llama", { attention_bias: true, mlp_bias: true }, { add_bias_linear: true, layernorm_epsilon: 1e-6 }],
    ["mistral", {}, { window_size: [4095, 0], window_attn_skip_freq: null }],
    ["qwen2", { sliding_window: 8 }, { window_size: null, add_qkv_bias: true, add_bias_linear: false }],
    ["qwen2", { use_sliding_window: true, sliding_window: 8, max_window_layers: 1 }, { window_size: [7, 0], window_attn_skip_freq: [0, 1, 1] }],
    ["qwen3", {}, { kv_channels: 128, qk_layernorm: true }],
    ["mixtral", {}, { rotary_base: 1e6, num_experts: 8, moe_ffn_hidden_size: 20, moe_router_pre_softmax: false }],
    ["qwen3_moe", { num_experts: 16, decoder_sparse_step: 2 }, { num_experts: 16, moe_layer_freq: [0, 1, 0], moe_router_pre_softmax: true }],
    ["gpt2", { vocab_size: 101 }, { bias_gelu_fusion: true, position_embedding_type: "learned_absolute" }],
    ["gpt2", { vocab_size: 101, activation_function: "gelu" }, { bias_gelu_fusion: false }],
  ])("%s with %j", (type, fields, expected) => {
    expect(read(type, fields).obstacles).toEqual([]);
    expect(argsOf(type, fields)).toMatchObject(expected);
    const config = JSON.parse(exported(argsOf(type, fields)).text);
    expect(config.model_type).toBe(type);
    expect(modelOfConfig(config, "").architecture).toEqual(read(type, fields).architecture);
  });

  test.each(Object.keys(CONFIGS).filter((type) => !NEEDS_CONFIG.includes(type)))("%s", (type) => {
    const { architecture, obstacles } = read(type, CONFIGS[type]);
    expect(obstacles).toEqual([]);
    const args = new Fields(argsOf(type, CONFIGS[type]) as never, "run");
    const { text } = configFor(readArgs(args, 101), "float32", "run");
    expect(args.obstacles).toEqual([]);
    expect(JSON.parse(text).model_type).toBe(type);
    expect(differences(modelOfConfig(JSON.parse(text), "").architecture, architecture)).toEqual([]);
  });

  test("code that transformers has taken in is no obstacle", () => {
    const auto_map = { AutoModelForCausalLM: "modeling_deepseek.DeepseekV3ForCausalLM" };
    expect(read("kimi_k2", { ...CONFIGS.deepseek_v3, auto_map }).obstacles).toEqual([]);
  });
});

describe("what affects logits and has no translation", () => {
  test.each([
    ["llama", { rope_scaling: { rope_type: "dynamic", factor: 2 } }, "rope_scaling.rope_type"],
    ["llama", { rope_scaling: { ...LLAMA3, high_freq_factor: 2 } }, "rope_scaling.high_freq_factor"],
    ["llama", { rope_scaling: { type: "linear", factor: 2.5 } }, "rope_scaling.factor"],
    ["llama", { rope_parameters: { partial_rotary_factor: 0.5 } }, "rope_parameters.partial_rotary_factor"],
    ["llama", { hidden_act: "gelu" }, "hidden_act"],
    ["llama", { attention_bias: true }, "mlp_bias"],
    ["llama", { sliding_window: 8 }, "sliding_window"],
    ["llama", { auto_map: { AutoModelForCausalLM: "own.Model" } }, "auto_map.AutoModelForCausalLM"],
    ["mistral", { layer_types: ["full_attention"] }, "layer_types"],
    ["qwen3", { attention_bias: true }, "attention_bias"],
    ["llama", { rope_scaling: { ...YARN, attention_factor: 2 } }, "rope_scaling.attention_factor"],
    ["glm4_moe", { rope_scaling: YARN }, "partial_rotary_factor"],
    ["glm4_moe", { norm_topk_prob: false }, "norm_topk_prob"],
    ["deepseek_v3", { ...CONFIGS.deepseek_v3, num_experts_per_tok: 3 }, "topk_group"],
    ["deepseek_v3", { ...CONFIGS.deepseek_v3, rope_interleave: false }, "rope_interleave"],
    ["phi3", { rope_scaling: { type: "yarn", factor: 2 } }, "rope_scaling.type"],
    ["gpt_oss", { swiglu_limit: 5 }, "swiglu_limit"],
    ["nemotron_h", { conv_kernel: 3 }, "conv_kernel"],
    ["gemma3_text", { final_logit_softcapping: 30 }, "final_logit_softcapping"],
    ["olmoe", { clip_qkv: 8 }, "clip_qkv"],
    ["gpt2", { activation_function: "relu" }, "activation_function"],
    ["gpt2", { scale_attn_by_inverse_layer_idx: true }, "scale_attn_by_inverse_layer_idx"],
  ])("in a %s config: %j", (type, fields, field) => {
    expect(read(type, fields).obstacles).toEqual([expect.stringContaining(`${field} is`)]);
  });

  test.each([
    ["llama", { rotary_interleaved: true }, /args.rotary_interleaved is true: this affects logits/],
    ["qwen2", { rotary_percent: 0.5 }, /no known family/],
    ["llama", { apply_layernorm_1p: true }, /no known family.*zeroCenteredNorms/],
    ["llama", { position_embedding_type: "mrope" }, /args.position_embedding_type/],
    ["llama", { window_size: [3, 3] }, /args.window_size/],
    [
      "llama",
      { normalization: "LayerNorm" },
      /no known family.*llama, the nearest, it has norm: layer against rms.*`rules`/,
    ],
    ["mixtral", { moe_router_score_function: "sqrtsoftplus" }, /args.moe_router_score_function/],
    ["mixtral", { moe_router_load_balancing_type: "sinkhorn" }, /args.moe_router_load_balancing_type/],
    ["mixtral", { moe_router_pre_softmax: true }, /no known family/],
  ])("in the args of a %s: %j", (type, change, message) => {
    expect(() => exported({ ...argsOf(type), ...change })).toThrow(message);
  });
});

test("periods in args become layers", () => {
  const { architecture } = exported({ ...argsOf("qwen3_moe"), moe_layer_freq: 2 });
  expect(architecture.stacks.decoder.blocks.experts.layers).toEqual([true, false, true]);
  const windowed = exported({ ...argsOf("qwen2"), window_size: [3, 0], window_attn_skip_freq: 2 });
  expect(windowed.architecture.stacks.decoder.blocks.attention.window).toEqual({
    size: 4,
    layers: [true, false, true],
  });
});

test("query groups count only with group_query_attention", () => {
  const { architecture } = exported({ ...argsOf("llama"), group_query_attention: false });
  expect(architecture.stacks.decoder.blocks.attention.keyValueHeads).toBe(4);
});

test("a vocabulary size that the tokenizer overrode is not trusted", () => {
  const report = new Report();
  expect(
    exported({ ...argsOf("llama"), tokenizer_type: "HuggingFaceTokenizer" }, 128, report).architecture.vocabulary,
  ).toBe(128);
  expect(report.warnings.join()).toMatch(/all 128 rows were kept/);
});

test.each([
  [300, { make_vocab_size_divisible_by: 128 }, true],
  [100, { make_vocab_size_divisible_by: 128 }, false],
  [100, { make_vocab_size_divisible_by: 128, tensor_model_parallel_size: 3 }, true],
  [300, { make_vocab_size_divisible_by: 8 }, false],
  [300, undefined, true],
  [100, undefined, false],
])("whether 384 rows are a vocabulary of %i padded, with args %j", (vocabulary, change, isPadding) => {
  const values = { ...argsOf("llama"), tokenizer_type: "HuggingFaceTokenizer", ...change };
  const trim = (report) =>
    identify(
      change && new Fields(values, "run"),
      read("llama", { vocab_size: vocabulary }),
      symbolic("e", "float32", [384, 16]),
      report,
    );
  if (!isPadding) expect(() => trim(new Report())).toThrow(/trained rows.*vocabulary-cut/);
  expect(trim(new Report(isPadding ? [] : ["vocabulary-cut"])).architecture.vocabulary).toBe(vocabulary);
});

test("a run with a spec of its own is exported only on request", () => {
  const withSpec = (...spec) => ({ ...argsOf("llama"), spec });
  expect(() => exported(withSpec("own.specs", "layer"))).toThrow(/--spec own.specs layer.*architecture/);
  expect(exported(withSpec("own.specs", "layer"), 128, new Report(["architecture"])).family.modelType).toBe("llama");
  expect(exported(withSpec("local")).family.modelType).toBe("llama");
});

test("a width that transformers' Llama refuses is written as Mistral", () => {
  const { architecture } = read("llama", { hidden_size: 18, head_dim: 4 });
  expect(JSON.parse(configFor(architecture, "float32", "").text)).toMatchObject({
    model_type: "mistral",
    sliding_window: null,
  });
});

test("a field of the wrong type is named", () => {
  expect(() => read("llama", { hidden_size: "16" })).toThrow(
    /config.json: hidden_size is "16", and should be a whole number/,
  );
});
