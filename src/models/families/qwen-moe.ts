// The experts of Qwen's families.
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Architecture, eachLayer } from "../architecture.ts";
import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import { sharedExperts } from "../blocks/shared-experts.ts";
import type { Fields } from "../fields.ts";
import { HF, layersOf, MEGATRON, mlpRules } from "./decoder.ts";

export function withQwenExperts(model: Architecture, config: Fields): Architecture {
  const [dense, step] = [config.list("mlp_only_layers"), config.size("decoder_sparse_step", 1)];
  return withBlock(model, experts, {
    count: config.size("num_local_experts", config.size("num_experts")),
    perToken: config.size("num_experts_per_tok"),
    ffnSize: config.size("moe_intermediate_size"),
    normalized: config.flag("norm_topk_prob"),
    layers: eachLayer(layersOf(model), (layer) => !dense?.includes(layer) && (layer + 1) % step === 0),
  });
}

/** Beside the routed experts, which the model must have already. */
export function withGatedSharedExpert(model: Architecture, config: Fields): Architecture {
  const ffnSize = config.size("shared_expert_intermediate_size");
  return withBlock(model, sharedExperts, { ffnSize, gated: true, layers: settingsOf(model, experts)?.layers });
}

export function writeQwenExperts(model: Architecture): JsonObject {
  const routed = settingsOf(model, experts);
  return {
    num_experts: routed?.count,
    num_experts_per_tok: routed?.perToken,
    moe_intermediate_size: routed?.ffnSize,
    norm_topk_prob: routed?.normalized,
    decoder_sparse_step: 1,
    mlp_only_layers: routed?.layers.flatMap((sparse, layer) => (sparse ? [] : [layer])),
    shared_expert_intermediate_size: settingsOf(model, sharedExperts)?.ffnSize,
  };
}

export function gatedSharedExpertRules(model: Architecture): Rule[] {
  if (!hasBlock(model, sharedExperts)) return [];
  return [
    ...mlpRules(`${HF}.mlp.shared_expert`, `${MEGATRON}.mlp.shared_experts`),
    { rename: `${HF}.mlp.shared_expert_gate.weight`, to: `${MEGATRON}.mlp.shared_experts.gate_weight` },
  ];
}
