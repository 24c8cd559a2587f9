// torchtitan's names, which changed in each release. They began as those of Meta's reference Llama.
import { RestitchError } from "../../errors.ts";
import type { Rule } from "../../rules/rule.ts";
import type { Architecture } from "../architecture.ts";
import { hasBlock, settingsOf } from "../blocks/block.ts";
import { type Experts, experts } from "../blocks/experts.ts";
import { type LatentAttention, latentAttention } from "../blocks/latent-attention.ts";
import { mlp } from "../blocks/mlp.ts";
import { mtpLayersOf } from "../blocks/mtp.ts";
import { sharedExperts } from "../blocks/shared-experts.ts";
import { HEAD, moduleRenames, renames } from "../family.ts";
import type { TorchtitanRelease } from "../naming.ts";
import { attentionOf, decoder, HF, layersOf } from "./decoder.ts";

const LAYER = "layers.{n}";

/** Within a layer, but for the head. */
const NAMES = {
  "0.2": { head: "output.weight", qkv: "attention", moe: "moe", bias: "expert_bias" },
  "0.3": { head: HEAD, qkv: "attention.qkv_linear", moe: "moe", bias: "expert_bias_E" },
  "0.4": { head: HEAD, qkv: "attention.qkv_linear", moe: "feed_forward", bias: "expert_bias_E" },
} as const;

/** The gate, up and down projections of all a layer's experts, before 0.4 fused the first two. */
const EXPERT_STACKS = {
  "0.2": ["w1", "w3", "w2"].map((name) => `experts.${name}`),
  "0.3": ["w1_EFD", "w3_EFD", "w2_EDF"].map((name) => `routed_experts.inner_experts.${name}`),
};

/** For families whose query and key rows are in transformers' order. The names are those of the model's parameters. */
export function torchtitanRules(model: Architecture, release: TorchtitanRelease): Rule[] {
  if (model.bias !== "none")
    throw new RestitchError("unsupported", "torchtitan's model has no biases, and this one has");
  const mtp = renames({
    [`${HF}.{enorm,hnorm,eh_proj}.weight`]: `${LAYER}.{enorm,hnorm,eh_proj}.weight`,
    [`${HF}.shared_head.norm.weight`]: `${LAYER}.mtp_norm.weight`,
    [`layers.{n+${layersOf(model)}}.*`]: "mtp_layers.{n}.*",
  });
  return [
    { rename: HEAD, to: NAMES[release].head, optional: true },
    ...renames({
      [decoder.embedding]: "tok_embeddings.weight",
      "model.norm.weight": "norm.weight",
      [`${HF}.input_layernorm.weight`]: `${LAYER}.attention_norm.weight`,
      [`${HF}.post_attention_layernorm.weight`]: `${LAYER}.ffn_norm.weight`,
      [`${HF}.self_attn.o_proj.weight`]: `${LAYER}.attention.wo.weight`,
    }),
    ...(hasBlock(model, latentAttention) ? latentRules(model, release) : attentionRules(model, release)),
    ...(hasBlock(model, mlp) ? mlpRules(`${HF}.mlp`, `${LAYER}.feed_forward`, release) : []),
    ...(hasBlock(model, experts) ? moeRules(model, release) : []),
    ...(mtpLayersOf(model) > 0 ? mtp : []),
  ];
}

/** transformers' Llama rotates the two halves of a head against each other, and torchtitan's neighbouring rows. */
export function torchtitanLlamaRules(model: Architecture, release: TorchtitanRelease): Rule[] {
  const { heads, keyValueHeads, headSize } = attentionOf(model);
  const inPairs = (part: string, count: number): Rule[] => {
    const name = `${HF}.self_attn.${part}_proj.weight`;
    const halves = [`${name}.first`, `${name}.second`];
    return [
      { split: name, to: halves, groups: count },
      { concat: halves, to: name, sizes: [1, 1], groups: (count * headSize) / 2 },
    ];
  };
  return [...inPairs("q", heads), ...inPairs("k", keyValueHeads), ...torchtitanRules(model, release)];
}

function attentionRules(model: Architecture, release: TorchtitanRelease): Rule[] {
  const [from, { qkNorm }] = [`${HF}.self_attn`, attentionOf(model)];
  return [
    { rename: `${from}.{q,k,v}_proj.weight`, to: `${LAYER}.${NAMES[release].qkv}.w{q,k,v}.weight` },
    ...(qkNorm ? moduleRenames(from, `${LAYER}.attention`, { "{q,k}_norm": "{q,k}_norm" }) : []),
    ...(release === "0.2" ? [] : [fuseQkv(model)]),
  ];
}

/** Grouped by key-value head, as Megatron's is. */
export function fuseQkv(model: Architecture): Rule {
  const { heads, keyValueHeads } = attentionOf(model);
  const [to, ...concat] = ["qkv", "q", "k", "v"].map((part) => `*.qkv_linear.w${part}.weight`);
  return { concat, to, sizes: [heads, keyValueHeads, keyValueHeads], groups: keyValueHeads };
}

function latentRules(model: Architecture, release: TorchtitanRelease): Rule[] {
  const { queryRank } = settingsOf(model, latentAttention) as LatentAttention;
  return moduleRenames(`${HF}.self_attn`, `${LAYER}.attention`, {
    ...(queryRank === undefined ? { q_proj: "wq" } : { q_a_proj: "wq_a", q_a_layernorm: "q_norm", q_b_proj: "wq_b" }),
    kv_a_proj_with_mqa: "wkv_a",
    kv_a_layernorm: "kv_norm",
    kv_b_proj: release === "0.4" ? "inner_attention.wkv_b" : "wkv_b",
  });
}

function mlpRules(from: string, to: string, release: TorchtitanRelease): Rule[] {
  const [gate, up] = [`${from}.gate_proj.weight`, `${from}.up_proj.weight`];
  return [
    { rename: `${from}.down_proj.weight`, to: `${to}.w2.weight` },
    ...(release === "0.4"
      ? [{ stack: [gate, up], to: `${to}.w13.weight` }]
      : renames({ [gate]: `${to}.w1.weight`, [up]: `${to}.w3.weight` })),
  ];
}

function moeRules(model: Architecture, release: TorchtitanRelease): Rule[] {
  const { count, selectionBias } = settingsOf(model, experts) as Experts;
  const [moe, each] = [`${LAYER}.${NAMES[release].moe}`, `${HF}.mlp.experts.{e}`];
  const stacks: Rule[] =
    release === "0.4"
      ? [
          ...mlpRules(each, each, release),
          { stack: `${each}.{w13,w2}.weight`, to: `${moe}.routed_experts.{w13,w2}.weight`, count },
        ]
      : ["gate", "up", "down"].map((part, at) => ({
          stack: `${each}.${part}_proj.weight`,
          to: `${moe}.${EXPERT_STACKS[release][at]}`,
          count,
        }));
  return [
    ...stacks,
    ...renames({
      [`${HF}.mlp.gate.weight`]: `${moe}.router.gate.weight`,
      ...(selectionBias && { [`${HF}.mlp.gate.e_score_correction_bias`]: `${moe}.${NAMES[release].bias}` }),
    }),
    ...(hasBlock(model, sharedExperts) ? mlpRules(`${HF}.mlp.shared_experts`, `${moe}.shared_experts`, release) : []),
  ];
}

/** torchtitan balances experts with a bias, even in a family that has none. These are its names, if so. */
export function surplusRouterBiases(model: Architecture, release: TorchtitanRelease): string[] {
  const routed = settingsOf(model, experts);
  if (!routed || routed.selectionBias) return [];
  const { moe, bias } = NAMES[release];
  return routed.layers.flatMap((isSparse, layer) => (isSparse ? [`layers.${layer}.${moe}.${bias}`] : []));
}

/** The head's name changed between releases, apart from the others. */
export function normalizeTorchtitan(release: TorchtitanRelease): Rule[] {
  return [
    { drop: "{freqs_cis,rope.freqs}" },
    { drop: "train_state.*" },
    { rename: "{output,lm_head}.weight", to: NAMES[release].head },
  ];
}
