// Megatron's `args`, to an architecture and from one.
import { dict, float, instance, PyGlobal, type PyObject, tuple } from "../../encodings/pickle/values.ts";
import {
  type Architecture,
  type Experts,
  eachLayer,
  LLAMA3_SCALING,
  type Rope,
  slidingWindow,
  type Window,
} from "../architecture.ts";
import type { Fields } from "../fields.ts";

const off = (names: string): Record<string, false> => Object.fromEntries(names.split(/\s+/).map((it) => [it, false]));
const unset = (names: string): Record<string, null> => Object.fromEntries(names.split(/\s+/).map((it) => [it, null]));

/** Settings that change logits and that no family has, each with the value that turns it off. Some are MindSpeed's. */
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

const NEUTRAL_FOR_EXPERTS = {
  ...off("moe_router_enable_expert_bias moe_apply_probs_on_input moe_router_force_load_balancing"),
  ...unset(`moe_router_group_topk moe_router_topk_limited_devices moe_expert_capacity_factor moe_latent_size
    moe_router_force_biased moe_mlp_glu_interleave_size moe_shared_expert_intermediate_size`),
  moe_router_score_function: "softmax",
  moe_router_topk_scaling_factor: 1,
};

/** Other tokenizers bring their own size, and Megatron then ignores `vocab_size`. */
export function vocabularyOf(args: Fields): number | undefined {
  const counts = !args.has("tokenizer_type") || /^(Null|TikTokenizer)/.test(String(args.get("tokenizer_type")));
  return counts ? args.optionalSize("vocab_size") : undefined;
}

export function readArgs(args: Fields, vocabulary: number): Architecture {
  const [layers, hiddenSize, heads] = ["num_layers", "hidden_size", "num_attention_heads"].map((key) => args.size(key));
  const ffnSize = args.size("ffn_hidden_size", 4 * hiddenSize);
  const bias = args.flag("add_bias_linear", true) ? "all" : args.flag("add_qkv_bias") ? "qkv" : "none";
  args.expect(NEUTRAL);
  if (args.has("nemo_config")) checkNemo(args);
  return {
    layers,
    hiddenSize,
    heads,
    keyValueHeads: args.flag("group_query_attention") ? args.size("num_query_groups", heads) : heads,
    headSize: args.size("kv_channels", Math.floor(hiddenSize / heads)),
    ffnSize,
    vocabulary,
    maxPositions: args.size("max_position_embeddings"),
    tied: !args.flag("untie_embeddings_and_output_weights"),
    norm: args.choice("normalization", { LayerNorm: "layer", RMSNorm: "rms" } as const, "LayerNorm"),
    normEpsilon: args.number("layernorm_epsilon", args.number("norm_epsilon", 1e-5)),
    activation: args.flag("swiglu") ? "swiglu" : readGelu(args),
    bias,
    qkNorm: args.flag("qk_layernorm"),
    rope: readRope(args),
    window: readWindow(args, layers),
    experts: args.get("num_experts") ? readExperts(args, layers, ffnSize) : undefined,
  };
}

/** Some of NeMo's classes, such as Gemma's and Baichuan's, change the computation in code. */
function checkNemo(args: Fields): void {
  const name = String(args.get("nemo_config"));
  if (!/^(GPT|(Code)?Llama([23]\d?)?|Mistral(NeMo)?|Mixtral|Qwen[23]\d?(MoE)?)Config/.test(name)) {
    args.reject("nemo_config");
  }
  if (/^Llama3\d/.test(name) && !args.has("scale_factor")) args.reject("scale_factor", `in a ${name}`);
  args.expect({ nemo_activation: args.flag("gated_linear_unit") ? "silu" : "gelu" });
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
    args.expect({
      ...LLAMA3_SCALING,
      old_context_len: LLAMA3_SCALING.original_max_position_embeddings,
      [interpolation]: 1,
    });
    return { base, scaling: { type: "llama3", factor: args.number("rope_scaling_factor", 8) } };
  }
  return {
    base,
    scaling: args.has(interpolation) ? { type: "linear", factor: args.number(interpolation) } : undefined,
  };
}

/** A frequency is a list with an entry for each layer, or a period. */
function readPattern(
  args: Fields,
  key: string,
  layers: number,
  periodic: (layer: number, period: number) => boolean,
): boolean[] {
  if (Array.isArray(args.get(key))) return (args.list(key, layers) as unknown[]).map(Boolean);
  return eachLayer(layers, (layer) => !args.has(key) || periodic(layer, args.size(key)));
}

function readWindow(args: Fields, layers: number): Window | undefined {
  const [before, after] = args.list("window_size", 2) ?? [-1, 0];
  if (after !== 0 || !Number.isInteger(before)) args.reject("window_size");
  const pattern = readPattern(args, "window_attn_skip_freq", layers, (layer, period) => (layer + 1) % period !== 0);
  return slidingWindow(Number(before) < 0 ? undefined : Number(before) + 1, pattern);
}

function readExperts(args: Fields, layers: number, ffnSize: number): Experts {
  args.expect(NEUTRAL_FOR_EXPERTS);
  const balancing = "moe_router_load_balancing_type";
  if (![args.get(balancing) ?? "none"].flat().every((type) => /^(none|(\w+_)?aux_loss)$/.test(String(type)))) {
    args.reject(balancing);
  }
  const normalized = !args.flag("moe_router_pre_softmax");
  args.expect({ norm_topk_prob: normalized });
  return {
    count: args.size("num_experts"),
    perToken: args.size("moe_router_topk", 2),
    ffnSize: args.size("moe_ffn_hidden_size", ffnSize),
    normalized,
    layers: readPattern(args, "moe_layer_freq", layers, (layer, period) => layer % period === 0),
  };
}

const pattern = (layers: readonly boolean[] | undefined): number[] | undefined =>
  layers?.includes(false) ? layers.map(Number) : undefined;

/** The architecture alone. Megatron's writer adds the parallel layout and the padded vocabulary. */
export function writeArgs(model: Architecture): PyObject {
  const { rope, window, experts } = model;
  const base = rope?.base ?? 10000;
  const args = instance(new PyGlobal("argparse", "Namespace"));
  args.state = dict({
    num_layers: model.layers,
    hidden_size: model.hiddenSize,
    ffn_hidden_size: model.ffnSize,
    num_attention_heads: model.heads,
    group_query_attention: model.keyValueHeads !== model.heads,
    num_query_groups: model.keyValueHeads,
    kv_channels: model.headSize,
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
    qk_layernorm: model.qkNorm,
    position_embedding_type: rope ? "rope" : "learned_absolute",
    add_position_embedding: true,
    rotary_base: base,
    rotary_percent: float(1),
    rotary_interleaved: false,
    use_rope_scaling: rope?.scaling?.type === "llama3",
    rope_scaling_factor: float(rope?.scaling?.type === "llama3" ? rope.scaling.factor : 8),
    rotary_seq_len_interpolation_factor: rope?.scaling?.type === "linear" ? rope.scaling.factor : null,
    window_size: window ? tuple(window.size - 1, 0) : null,
    window_attn_skip_freq: pattern(window?.layers) ?? null,
    num_experts: experts?.count ?? null,
    moe_ffn_hidden_size: experts?.ffnSize ?? null,
    moe_router_topk: experts?.perToken ?? 2,
    moe_router_pre_softmax: experts?.normalized === false,
    moe_layer_freq: pattern(experts?.layers) ?? 1,
  });
  return args;
}

/** The flags that this model needs, and that Megatron's `--use-checkpoint-args` does not restore. */
export function unrestoredFlags({ normEpsilon, qkNorm, activation, rope, window }: Architecture): string[] {
  const skipped = pattern(window?.layers);
  return [
    normEpsilon !== 1e-5 && `--norm-epsilon ${normEpsilon}`,
    qkNorm && "--qk-layernorm",
    activation === "gelu" && "--no-bias-gelu-fusion",
    rope?.scaling?.type === "llama3" && `--use-rope-scaling --rope-scaling-factor ${rope.scaling.factor}`,
    rope?.scaling?.type === "linear" && `--rotary-seq-len-interpolation-factor ${rope.scaling.factor}`,
    window && `--window-size ${window.size - 1},0`,
    skipped && `--window-attn-skip-freq [${skipped}]`,
  ].filter((flag) => typeof flag === "string");
}
