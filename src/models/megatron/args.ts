// Megatron's `args`, to an architecture and from one.
import { float, type PyValue } from "../../encodings/pickle/values.ts";
import { type Architecture, LLAMA3_SCALING, type Placed } from "../architecture.ts";
import { asFlags, type Block, hybridPattern, patternOf, withBlock } from "../blocks/block.ts";
import { BLOCKS, STACKS } from "../blocks/registry.ts";
import { readTower, towerArgs } from "../blocks/vision.ts";
import type { Fields } from "../fields.ts";
import { readPositions, ropeFlags, writePositions } from "./rope.ts";

const off = (names: string): Record<string, false> => Object.fromEntries(names.split(/\s+/).map((it) => [it, false]));
const unset = (names: string): Record<string, null> => Object.fromEntries(names.split(/\s+/).map((it) => [it, null]));

/** Settings that change logits and are refused, each with the value that turns it off. Some are MindSpeed's. */
const NEUTRAL = {
  ...off(`apply_residual_connection_post_layernorm qk_l2_norm use_mup rotary_interleaved geglu add_rmsnorm_offset
    input_embeds_norm use_glm_rope scale_embeddings`),
  ...unset(`no_rope_freq softmax_scale heterogeneous_layers_config_path rope_scaling_type sliding_window
    scale_depth dim_model_base query_pre_attn_scalar attn_logit_softcapping output_logit_softcapping output_multiplier_scale`),
  embedding_multiplier_scale: 1,
};

/** What gpt-oss's activation has besides `quick_geglu`. */
const CLAMPED = { glu_linear_offset: 1, activation_func_clamp_value: 7 };
const HYBRID_SPEC = "megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec";

/** Other tokenizers bring their own size, and Megatron then ignores `vocab_size`. */
export function vocabularyOf(args: Fields): number | undefined {
  const counts = !args.has("tokenizer_type") || /^(Null|TikTokenizer)/.test(String(args.get("tokenizer_type")));
  return counts ? args.optionalSize("vocab_size") : undefined;
}

export function readArgs(args: Fields, vocabulary: number): Architecture {
  const count = args.size("num_layers");
  const pattern = readPattern(args, count);
  args.expect(NEUTRAL);
  checkUnstated(args);
  let model: Architecture = {
    hiddenSize: args.size("hidden_size"),
    vocabulary,
    maxPositions: args.size("max_position_embeddings"),
    tied: !args.flag("untie_embeddings_and_output_weights"),
    norm: args.choice("normalization", { LayerNorm: "layer", RMSNorm: "rms" } as const, "LayerNorm"),
    normEpsilon: args.number("layernorm_epsilon", args.number("norm_epsilon", 1e-5)),
    zeroCenteredNorms: args.flag("layernorm_zero_centered_gamma") || args.flag("apply_layernorm_1p"),
    activation: readActivation(args),
    bias: args.flag("add_bias_linear", true) ? "all" : args.flag("add_qkv_bias") ? "qkv" : "none",
    ...readPositions(args),
    hybrid: pattern !== undefined,
    tower: args.has("vision_config") ? readTower(args, args.size("hidden_size")) : undefined,
    stacks: { decoder: { count, blocks: {} } },
  };
  for (const block of BLOCKS) {
    const settings = block.readArgs?.(args, count);
    const layers = pattern?.map((symbol) => symbol === block.symbol);
    if (settings) model = withBlock(model, block, { ...settings, layers: layers ?? settings.layers });
  }
  for (const stack of STACKS) {
    const layers = stack.readArgs?.(args, model.stacks.decoder);
    if (layers) model = { ...model, stacks: { ...model.stacks, [stack.name]: layers } };
  }
  return model;
}

/** The symbols of a hybrid model's decoder layers. After a `/` come those for multi-token prediction. */
function readPattern(args: Fields, layers: number): string[] | undefined {
  const symbols = hybridPattern(args)?.split("/")[0].split("");
  if (!symbols) args.expect({ is_hybrid_model: false });
  else if (symbols.length !== layers || symbols.some((it) => !BLOCKS.some(({ symbol }) => symbol === it)))
    args.reject(args.has("hybrid_layer_pattern") ? "hybrid_layer_pattern" : "hybrid_override_pattern");
  return symbols;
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

function readActivation(args: Fields): Architecture["activation"] {
  if (args.flag("quick_geglu")) {
    for (const [name, value] of Object.entries(CLAMPED))
      if (args.get(name) !== value) args.reject(name, "with quick_geglu");
    return "clamped-swiglu";
  }
  args.expect({ glu_linear_offset: 0, activation_func_clamp_value: null });
  if (args.flag("squared_relu")) return "squared-relu";
  if (args.flag("swiglu")) return "swiglu";
  args.expect({ use_te_activation_func: false });
  // The fused kernel, which is the default, computes the tanh form.
  if (args.flag("bias_gelu_fusion", true)) return "tanh-gelu";
  // Megatron-Core ignores this flag, and some forks do not.
  args.expect({ openai_gelu: false });
  return "gelu";
}

/** What `make` gives for each block that the model has settings for. */
function forBlocks<T>(model: Architecture, make: (block: Block, settings: Placed) => T): T[] {
  const { blocks } = model.stacks.decoder;
  return BLOCKS.filter(({ name }) => blocks[name]).map((block) => make(block, blocks[block.name]));
}

/** The architecture alone. Megatron's writer adds the parallel layout and the padded vocabulary. */
export function writeArgs(model: Architecture): Record<string, PyValue> {
  const { activation, stacks } = model;
  const shared = {
    num_layers: stacks.decoder.count,
    hidden_size: model.hiddenSize,
    vocab_size: model.vocabulary,
    max_position_embeddings: model.maxPositions,
    untie_embeddings_and_output_weights: !model.tied,
    normalization: model.norm === "rms" ? "RMSNorm" : "LayerNorm",
    layernorm_epsilon: float(model.normEpsilon),
    norm_epsilon: float(model.normEpsilon),
    ...(model.zeroCenteredNorms && { layernorm_zero_centered_gamma: true, apply_layernorm_1p: true }),
    swiglu: activation === "swiglu",
    bias_gelu_fusion: activation === "tanh-gelu",
    ...(activation === "squared-relu" && { squared_relu: true }),
    ...(activation === "clamped-swiglu" && { quick_geglu: true, ...CLAMPED }),
    add_bias_linear: model.bias === "all",
    add_qkv_bias: model.bias !== "none",
    ...writePositions(model),
    ...towerArgs(model),
    // Megatron's defaults, for a model without experts.
    num_experts: null,
    moe_ffn_hidden_size: null,
    moe_router_topk: 2,
    moe_router_pre_softmax: false,
    moe_layer_freq: 1,
  };
  return Object.assign(
    shared,
    ...forBlocks(model, (block, settings) => block.writeArgs?.(settings)),
    ...STACKS.map((stack) => stacks[stack.name] && stack.writeArgs?.(stacks[stack.name])),
    model.hybrid && { hybrid_layer_pattern: patternOf(model, BLOCKS), moe_layer_freq: 1 },
  );
}

/** The flags that this model needs, and that Megatron's `--use-checkpoint-args` does not restore. */
export function unrestoredFlags(model: Architecture): string[] {
  const { normEpsilon, activation } = model;
  return [
    normEpsilon !== 1e-5 && `--norm-epsilon ${normEpsilon}`,
    activation === "gelu" && "--no-bias-gelu-fusion",
    activation === "clamped-swiglu" && ["--quick-geglu", ...asFlags(CLAMPED)].join(" "),
    model.zeroCenteredNorms && "--apply-layernorm-1p",
    model.hybrid && `--spec ${HYBRID_SPEC}`,
    ...ropeFlags(model),
    ...forBlocks(model, (block, settings) => block.flags?.(settings)).flat(),
  ].filter((flag) => typeof flag === "string");
}
