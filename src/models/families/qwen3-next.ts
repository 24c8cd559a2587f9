import { float } from "../../encodings/pickle/values.ts";
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import type { Architecture } from "../architecture.ts";
import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { type DeltaNet, deltaNet, deltaNetSizes } from "../blocks/delta-net.ts";
import { experts } from "../blocks/experts.ts";
import { mtpLayersOf, withMtp } from "../blocks/mtp.ts";
import { type Family, renames } from "../family.ts";
import type { Fields } from "../fields.ts";
import {
  decoder,
  HF,
  MEGATRON,
  readDecoder,
  readLayerTypes,
  withAttention,
  writeDecoder,
  writeLayerTypes,
} from "./decoder.ts";
import { mtpBlockRule, mtpLayer } from "./deepseek-moe.ts";
import { expertRules } from "./experts.ts";
import { gatedSharedExpertRules, withGatedSharedExpert, withQwenExperts, writeQwenExperts } from "./qwen-moe.ts";
import { readRope } from "./rope.ts";

const [LINEAR, MIXER] = [`${HF}.linear_attn`, `${MEGATRON}.self_attention`];

export const qwen3Next: Family = {
  ...decoder,
  modelType: "qwen3_next",
  className: "Qwen3NextForCausalLM",
  defaults: {
    num_key_value_heads: 2,
    head_dim: 256,
    max_position_embeddings: 32768,
    rms_norm_eps: 1e-6,
    partial_rotary_factor: 0.25,
    num_experts: 512,
    num_experts_per_tok: 10,
    moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512,
    norm_topk_prob: true,
  },
  // The config does not count the layer for multi-token prediction that the published files have.
  readConfig: (config) => withMtp(withGatedSharedExpert(withQwenExperts(readMixers(config), config), config), 1),
  writeConfig: (model) => ({ ...writeMixers(model), ...writeQwenExperts(model) }),
  suits: (model) => model.zeroCenteredNorms === true && hasBlock(model, experts),
  rules: mixerRules(ungroupRules),
};

/** Dense layers that have gated attention or a delta net. */
export function readMixers(config: Fields): Architecture {
  config.expect({ attention_bias: false });
  const model = withAttention(readDecoder(config, readRope(config, true)), { qkNorm: true, gated: true });
  const isLinear = (layer: number): boolean => (layer + 1) % config.size("full_attention_interval", 4) !== 0;
  return withBlock({ ...model, zeroCenteredNorms: true }, deltaNet, {
    keyHeads: config.size("linear_num_key_heads", 16),
    valueHeads: config.size("linear_num_value_heads", 32),
    keySize: config.size("linear_key_head_dim", 128),
    valueSize: config.size("linear_value_head_dim", 128),
    kernel: config.size("linear_conv_kernel_dim", 4),
    layers: readLayerTypes(model, config, "linear_attention", isLinear),
  });
}

export function writeMixers(model: Architecture): JsonObject {
  const linear = settingsOf(model, deltaNet);
  return {
    ...writeDecoder(model),
    partial_rotary_factor: float(model.rope?.fraction ?? 1),
    layer_types: writeLayerTypes(model, "linear_attention", linear?.layers),
    ...(linear && deltaNetSizes(linear)),
  };
}

export const sections = (names: string): string[] => names.split(" ").map((name) => `${LINEAR}.in_proj_${name}.weight`);

/** The published projections are grouped by key head. */
function ungroupRules({ keyHeads, valueHeads, keySize, valueSize }: DeltaNet): Rule[] {
  const [keys, values] = [keyHeads * keySize, valueHeads * valueSize];
  return [
    { split: sections("qkvz")[0], to: sections("q k v z"), sizes: [keys, keys, values, values], groups: keyHeads },
    { split: sections("ba")[0], to: sections("b a"), groups: keyHeads },
  ];
}

/** `toSections` cuts the published input projections into `in_proj_q` and the other sections. */
export function mixerRules(toSections: (settings: DeltaNet) => Rule[]): Family["rules"] {
  const rules = expertRules({
    more: (model) => [...gatedSharedExpertRules(model), ...deltaNetRules(model, toSections)],
  });
  return { ...rules, megatron: (model) => withMtpRules(model, rules.megatron(model)) };
}

function deltaNetRules(model: Architecture, toSections: (settings: DeltaNet) => Rule[]): Rule[] {
  if (!hasBlock(model, deltaNet)) return [];
  const settings = settingsOf(model, deltaNet) as DeltaNet;
  const { keyHeads, valueHeads, keySize, valueSize } = settings;
  const sizes = [keyHeads * keySize, valueHeads * valueSize, valueHeads].flatMap((size) => [size, size]);
  return [
    ...toSections(settings),
    { concat: sections("q k v z b a"), to: `${MIXER}.in_proj.weight`, sizes },
    // The one norm that transformers does not centre on zero.
    { add: `${LINEAR}.norm.weight`, to: `${MIXER}.out_norm.weight`, value: -1 },
    { rename: `${LINEAR}.{A_log,dt_bias}`, to: `${MIXER}.{A_log,dt_bias}` },
    { rename: `${LINEAR}.{conv1d,out_proj}.weight`, to: `${MIXER}.{conv1d,out_proj}.weight` },
  ];
}

function withMtpRules(model: Architecture, rules: Rule[]): Rule[] {
  if (mtpLayersOf(model) === 0) return rules;
  const own = renames({
    "mtp.layers.{n}.*": `${mtpLayer(model)}.*`,
    "mtp.pre_fc_norm_embedding.weight": "mtp.layers.0.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "mtp.layers.0.hnorm.weight",
    "mtp.fc.weight": "mtp.layers.0.eh_proj.weight",
    "mtp.norm.weight": "mtp.layers.0.final_layernorm.weight",
  });
  return [...own, ...rules, mtpBlockRule(model)];
}
