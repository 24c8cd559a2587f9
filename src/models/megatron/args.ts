// Megatron's `args`, to an architecture and from one.
import { float, type PyValue } from "../../encodings/pickle/values.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Architecture, LLAMA3_SCALING, type Placed, type Rope } from "../architecture.ts";
import { type Block, settingsOf, withBlock } from "../blocks/block.ts";
import { BLOCKS, STACKS } from "../blocks/registry.ts";
import type { Fields } from "../fields.ts";

const off = (names: string): Record<string, false> => Object.fromEntries(names.split(/\s+/).map((it) => [it, false]));
const unset = (names: string): Record<string, null> => Object.fromEntries(names.split(/\s+/).map((it) => [it, null]));

/**
 * Settings that change logits and are refused unless a block reads them, each with the value that turns it off.
 * Some are MindSpeed's.
 */
const NEUTRAL = {
  ...off(`apply_residual_connection_post_layernorm apply_layernorm_1p layernorm_zero_centered_gamma squared_relu
    quick_geglu qk_l2_norm attention_output_gate multi_latent_attention use_mup rotary_interleaved is_hybrid_model
    geglu add_rmsnorm_offset input_embeds_norm use_glm_rope scale_embeddings`),
  ...unset(`activation_func_clamp_value no_rope_freq softmax_scale experimental_attention_variant mrope_section
    heterogeneous_layers_config_path hybrid_override_pattern hybrid_layer_pattern rope_scaling_type sliding_window
    scale_depth dim_model_base query_pre_attn_scalar attn_logit_softcapping output_logit_softcapping output_multiplier_scale`),
  rotary_percent: 1,
  rope_type: "rope",
  softmax_type: "vanilla",
  glu_linear_offset: 0,
  embedding_multiplier_scale: 1,
};

/** Other tokenizers bring their own size, and Megatron then ignores `vocab_size`. */
export function vocabularyOf(args: Fields): number | undefined {
  const counts = !args.has("tokenizer_type") || /^(Null|TikTokenizer)/.test(String(args.get("tokenizer_type")));
  return counts ? args.optionalSize("vocab_size") : undefined;
}

export function readArgs(args: Fields, vocabulary: number): Architecture {
  const count = args.size("num_layers");
  const read = [...BLOCKS, ...STACKS].flatMap(({ readsArgs = [] }) => readsArgs);
  const expect = (neutral: JsonObject = {}): void =>
    args.expect(Object.fromEntries(Object.entries(neutral).filter(([name]) => !read.includes(name))));
  expect(NEUTRAL);
  checkUnstated(args);
  let model: Architecture = {
    hiddenSize: args.size("hidden_size"),
    vocabulary,
    maxPositions: args.size("max_position_embeddings"),
    tied: !args.flag("untie_embeddings_and_output_weights"),
    norm: args.choice("normalization", { LayerNorm: "layer", RMSNorm: "rms" } as const, "LayerNorm"),
    normEpsilon: args.number("layernorm_epsilon", args.number("norm_epsilon", 1e-5)),
    activation: args.flag("swiglu") ? "swiglu" : readGelu(args),
    bias: args.flag("add_bias_linear", true) ? "all" : args.flag("add_qkv_bias") ? "qkv" : "none",
    rope: readRope(args),
    stacks: { decoder: { count, blocks: {} } },
  };
  for (const block of BLOCKS) {
    const settings = block.readArgs?.(args, count);
    if (!settings) continue;
    expect(block.neutralArgs);
    model = withBlock(model, block, settings);
  }
  for (const stack of STACKS) {
    const layers = stack.readArgs?.(args, model.stacks.decoder);
    if (layers) model = { ...model, stacks: { ...model.stacks, [stack.name]: layers } };
  }
  return model;
}

/** Rejects what Megatron has no argument for. Some of NeMo's classes, such as Gemma's, change the computation in code. */
export function checkUnstated(args: Fields): void {
  if (args.flag("use_rope_scaling"))
    args.expect({ ...LLAMA3_SCALING, old_context_len: LLAMA3_SCALING.original_max_position_embeddings });
  if (!args.has("nemo_config")) return;
  const name = String(args.get("nemo_config"));
  if (!/^(GPT|(Code)?Llama([23]\d?)?|Mistral(NeMo)?|Mixtral|Qwen[23]\d?(MoE)?)Config/.test(name)) {
    args.reject("nemo_config");
  }
  if (/^Llama3\d/.test(name) && !args.has("scale_factor")) args.reject("scale_factor", `in a ${name}`);
  if (!args.flag("squared_relu")) args.expect({ nemo_activation: args.flag("gated_linear_unit") ? "silu" : "gelu" });
}

/** The fused kernel, which is the default, computes the tanh form. */
function readGelu(args: Fields): Architecture["activation"] {
  args.expect({ use_te_activation_func: false });
  if (args.flag("bias_gelu_fusion", true)) return "tanh-gelu";
  // Megatron-Core ignores this flag, and some forks do not.
  args.expect({ openai_gelu: false });
  return "gelu";
}

function readRope(args: Fields): Rope | undefined {
  const rotary = args.choice("position_embedding_type", { learned_absolute: false, rope: true }, "learned_absolute");
  if (!rotary && !args.flag("use_rotary_position_embeddings")) return undefined;
  const base = args.number("rotary_base", 10000);
  const interpolation = "rotary_seq_len_interpolation_factor";
  if (args.flag("use_rope_scaling")) {
    args.expect({ [interpolation]: 1 });
    return { base, scaling: { type: "llama3", factor: args.number("rope_scaling_factor", 8) } };
  }
  return {
    base,
    scaling: args.has(interpolation) ? { type: "linear", factor: args.number(interpolation) } : undefined,
  };
}

function blocksOf(model: Architecture): [Block, Placed][] {
  return BLOCKS.flatMap((block): [Block, Placed][] => {
    const settings = settingsOf(model, block);
    return settings ? [[block, settings]] : [];
  });
}

/** The architecture alone. Megatron's writer adds the parallel layout and the padded vocabulary. */
export function writeArgs(model: Architecture): Record<string, PyValue> {
  const { rope, stacks } = model;
  const shared = {
    num_layers: stacks.decoder.count,
    hidden_size: model.hiddenSize,
    vocab_size: model.vocabulary,
    max_position_embeddings: model.maxPositions,
    untie_embeddings_and_output_weights: !model.tied,
    normalization: model.norm === "rms" ? "RMSNorm" : "LayerNorm",
    layernorm_epsilon: float(model.normEpsilon),
    norm_epsilon: float(model.normEpsilon),
    swiglu: model.activation === "swiglu",
    bias_gelu_fusion: model.activation === "tanh-gelu",
    add_bias_linear: model.bias === "all",
    add_qkv_bias: model.bias !== "none",
    position_embedding_type: rope ? "rope" : "learned_absolute",
    add_position_embedding: true,
    rotary_base: rope?.base ?? 10000,
    rotary_percent: float(1),
    rotary_interleaved: false,
    use_rope_scaling: rope?.scaling?.type === "llama3",
    rope_scaling_factor: float(rope?.scaling?.type === "llama3" ? rope.scaling.factor : 8),
    rotary_seq_len_interpolation_factor: rope?.scaling?.type === "linear" ? rope.scaling.factor : null,
    // Megatron's defaults, for a model without experts.
    num_experts: null,
    moe_ffn_hidden_size: null,
    moe_router_topk: 2,
    moe_router_pre_softmax: false,
    moe_layer_freq: 1,
  };
  return Object.assign(
    shared,
    ...blocksOf(model).map(([block, settings]) => block.writeArgs?.(settings)),
    ...STACKS.map((stack) => stacks[stack.name] && stack.writeArgs?.(stacks[stack.name])),
  );
}

/** The flags that this model needs, and that Megatron's `--use-checkpoint-args` does not restore. */
export function unrestoredFlags(model: Architecture): string[] {
  const { normEpsilon, activation, rope } = model;
  return [
    normEpsilon !== 1e-5 && `--norm-epsilon ${normEpsilon}`,
    activation === "gelu" && "--no-bias-gelu-fusion",
    rope?.scaling?.type === "llama3" && `--use-rope-scaling --rope-scaling-factor ${rope.scaling.factor}`,
    rope?.scaling?.type === "linear" && `--rotary-seq-len-interpolation-factor ${rope.scaling.factor}`,
    ...blocksOf(model).flatMap(([block, settings]) => block.flags?.(settings) ?? []),
  ].filter((flag) => typeof flag === "string");
}
