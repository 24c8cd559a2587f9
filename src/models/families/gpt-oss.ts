import type { Rule } from "../../rules/rule.ts";
import { type Architecture, YARN_DEFAULTS, type Yarn } from "../architecture.ts";
import { settingsOf } from "../blocks/block.ts";
import { type Experts, experts } from "../blocks/experts.ts";
import { type Family, renames } from "../family.ts";
import {
  attentionOf,
  decoder,
  decoderRules,
  HF,
  MEGATRON,
  readDecoder,
  readLayerTypes,
  withAttention,
  withWindow,
  writeDecoder,
  writeLayerTypes,
} from "./decoder.ts";
import { withExpertsForMlp, writeExpertsForMlp } from "./experts.ts";
import { readRope } from "./rope.ts";

const DEFAULT_YARN: Yarn = { type: "yarn", factor: 32, ...YARN_DEFAULTS, truncate: false, mscale: 1, mscaleAllDim: 0 };

export const gptOss: Family = {
  ...decoder,
  modelType: "gpt_oss",
  className: "GptOssForCausalLM",
  defaults: {
    num_key_value_heads: 8,
    head_dim: 64,
    max_position_embeddings: 131072,
    rms_norm_eps: 1e-5,
    rope_theta: 150000,
    sliding_window: 128,
  },
  readConfig(config) {
    config.expect({ attention_bias: true, swiglu_limit: 7 });
    const isStated = config.has("rope_scaling") || config.has("rope_parameters");
    const rope = readRope(config);
    const dense = readDecoder(config, isStated ? rope : { ...rope, scaling: DEFAULT_YARN });
    const slides = readLayerTypes(dense, config, "sliding_attention", (layer) => layer % 2 === 0);
    const model = withWindow(withAttention(dense, { sinks: true }), config, slides);
    const count = config.size("num_experts", config.size("num_local_experts", 128));
    const routed = { count, perToken: config.size("num_experts_per_tok", 4), normalized: true };
    return withExpertsForMlp({ ...model, activation: "clamped-swiglu", bias: "all" }, routed);
  },
  writeConfig(model) {
    const [{ window }, written] = [attentionOf(model), writeDecoder(model)];
    return {
      ...written,
      rope_scaling: written.rope_scaling ?? { rope_type: "default" },
      ...writeExpertsForMlp(model),
      sliding_window: window?.size,
      layer_types: writeLayerTypes(model, "sliding_attention", window?.layers),
    };
  },
  suits: (model) => model.activation === "clamped-swiglu",
  rules: { megatron: megatronRules },
};

/** A layer's experts are one tensor of `[experts, in, out]`, in which the outputs of gate and up alternate. */
function megatronRules(model: Architecture): Rule[] {
  const { count, ffnSize } = settingsOf(model, experts) as Experts;
  const [fused, each] = [`${HF}.mlp.experts`, `${MEGATRON}.mlp.experts.local_experts.{e}`];
  const halves = [`${each}.gate.{kind}`, `${each}.up.{kind}`];
  return [
    ...decoderRules(model),
    ...renames({
      [`${HF}.self_attn.sinks`]: `${MEGATRON}.self_attention.core_attention.softmax_offset`,
      [`${HF}.mlp.router.{kind}`]: `${MEGATRON}.mlp.router.{kind}`,
    }),
    { transpose: `${fused}.{gate_up,down}_proj`, order: [0, 2, 1] },
    { unstack: `${fused}.gate_up_proj`, to: `${each}.gate_up.weight`, count },
    { unstack: `${fused}.gate_up_proj_bias`, to: `${each}.gate_up.bias`, count },
    { unstack: `${fused}.down_proj`, to: `${each}.linear_fc2.weight`, count },
    { unstack: `${fused}.down_proj_bias`, to: `${each}.linear_fc2.bias`, count },
    { split: `${each}.gate_up.{kind}`, to: halves, groups: ffnSize },
    { concat: halves, to: `${each}.linear_fc1.{kind}`, sizes: [1, 1] },
  ];
}
