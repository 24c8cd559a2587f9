// The experts and the multi-token prediction of DeepSeek-V3, which other families have taken up.
import { float } from "../../encodings/pickle/values.ts";
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Architecture, eachLayer } from "../architecture.ts";
import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { experts, routing } from "../blocks/experts.ts";
import { mtpLayersOf, withMtp } from "../blocks/mtp.ts";
import { sharedExperts } from "../blocks/shared-experts.ts";
import { type Family, HEAD, renames } from "../family.ts";
import type { Fields } from "../fields.ts";
import { decoder, HF, layersOf, MEGATRON, mlpRules } from "./decoder.ts";
import { expertRules } from "./experts.ts";

/** Sigmoid scores, with a bias for the choice. */
export function withSigmoidExperts(model: Architecture, config: Fields, layers: readonly boolean[]): Architecture {
  const [perToken, chosen] = [config.size("num_experts_per_tok"), config.size("topk_group", 1)];
  const routed = routing(config.number("routed_scaling_factor", 1), config.size("n_group", 1), chosen);
  config.expect({ scoring_func: "sigmoid", topk_method: "noaux_tc", moe_layer_freq: 1 });
  const normalized = config.flag("norm_topk_prob");
  if (normalized !== perToken > 1)
    config.reject("norm_topk_prob", "where Megatron normalises the sigmoid scores of two experts or more");
  const counted = Math.floor(perToken / chosen);
  if (routed.groups && counted !== 2)
    config.reject("topk_group", `so that Megatron would score a group by its best ${counted} experts, not its best 2`);
  return withBlock(model, experts, {
    count: config.size("num_local_experts", config.size("n_routed_experts")),
    ffnSize: config.size("moe_intermediate_size"),
    perToken,
    normalized,
    sigmoid: true,
    selectionBias: true,
    ...routed,
    layers,
  });
}

export function writeSigmoidExperts(model: Architecture): JsonObject {
  const routed = settingsOf(model, experts);
  return {
    n_routed_experts: routed?.count,
    num_experts_per_tok: routed?.perToken,
    moe_intermediate_size: routed?.ffnSize,
    norm_topk_prob: routed?.normalized,
    routed_scaling_factor: float(routed?.scale ?? 1),
    n_group: routed?.groups?.count ?? 1,
    topk_group: routed?.groups?.chosen ?? 1,
  };
}

/** Dense layers, then layers with experts, then those for multi-token prediction. */
export function withDeepseekLayers(dense: Architecture, config: Fields): Architecture {
  const layers = eachLayer(layersOf(dense), (layer) => layer >= config.number("first_k_dense_replace"));
  let model = layers.includes(true) ? withSigmoidExperts(dense, config, layers) : dense;
  const ffnSize = config.number("n_shared_experts", 0) * (settingsOf(model, experts)?.ffnSize ?? 0);
  if (ffnSize > 0) model = withBlock(model, sharedExperts, { ffnSize, gated: false, layers });
  return withMtp(model, config.number("num_nextn_predict_layers", config.number("num_mtp_layers", 1)));
}

export function writeDeepseekLayers(model: Architecture): JsonObject {
  const [routed, shared] = [settingsOf(model, experts), settingsOf(model, sharedExperts)];
  return {
    ...writeSigmoidExperts(model),
    n_shared_experts: routed && Math.floor((shared?.ffnSize ?? 0) / routed.ffnSize),
    first_k_dense_replace: routed?.layers.indexOf(true) ?? layersOf(model),
    num_nextn_predict_layers: mtpLayersOf(model),
  };
}

/** A layer for multi-token prediction, under the number that follows the decoder's. */
export const mtpLayer = (model: Architecture): string => `model.layers.{n+${layersOf(model)}}`;

/** After the rules for the decoder's layers, which have taken these layers for more of them. */
export function mtpBlockRule(model: Architecture): Rule {
  return { rename: `decoder.layers.{n+${layersOf(model)}}.*`, to: "mtp.layers.{n}.mtp_model_layer.*" };
}

function ownRules(model: Architecture): Rule[] {
  const mtp = renames({
    [`${mtpLayer(model)}.{enorm,hnorm,eh_proj}.weight`]: "mtp.layers.{n}.{enorm,hnorm,eh_proj}.weight",
    [`${mtpLayer(model)}.shared_head.norm.weight`]: "mtp.layers.{n}.final_layernorm.weight",
  });
  const bias = { rename: `${HF}.mlp.gate.e_score_correction_bias`, to: `${MEGATRON}.mlp.router.expert_bias` };
  return [
    ...(hasBlock(model, experts) ? [bias] : []),
    ...(hasBlock(model, sharedExperts) ? mlpRules(`${HF}.mlp.shared_experts`, `${MEGATRON}.mlp.shared_experts`) : []),
    ...(mtpLayersOf(model) > 0 ? [...mtp, mtpBlockRule(model)] : []),
  ];
}

export const deepseekMoe: Pick<Family, "embedding" | "normalize" | "copies" | "rules"> = {
  ...decoder,
  copies: (model) =>
    Array.from({ length: mtpLayersOf(model) }, (_, at) => `model.layers.${layersOf(model) + at}`).flatMap((layer) => [
      { copy: decoder.embedding, to: `${layer}.embed_tokens.weight` },
      { copy: model.tied ? decoder.embedding : HEAD, to: `${layer}.shared_head.head.weight` },
    ]),
  rules: expertRules({ more: ownRules }),
};
