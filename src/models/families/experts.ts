import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import type { Architecture } from "../architecture.ts";
import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { type Experts, experts } from "../blocks/experts.ts";
import type { Family } from "../family.ts";
import { decoderRules, HF, MEGATRON, MLP, mlpOf, mlpRules } from "./decoder.ts";

/** Experts in every layer, each as wide as the config's MLP. */
export function withExpertsForMlp(model: Architecture, settings: Omit<Experts, "ffnSize">): Architecture {
  const { count, perToken, normalized } = settings;
  return withBlock(model, experts, { count, perToken, ffnSize: mlpOf(model).ffnSize, normalized });
}

export function writeExpertsForMlp(model: Architecture): JsonObject {
  const routed = settingsOf(model, experts);
  const { ffnSize } = routed ?? mlpOf(model);
  return { intermediate_size: ffnSize, num_local_experts: routed?.count, num_experts_per_tok: routed?.perToken };
}

/** The rules of a decoder whose published files keep each expert apart, under the module `block`. `more` follow them. */
export function expertRules({
  block = "mlp",
  names = MLP,
  more = (_: Architecture): Rule[] => [],
} = {}): Family["rules"] {
  const [gate, up, down] = names.map((name) => `*.${block}.experts.{e}.${name}.weight`);
  const routed = [
    { rename: `${HF}.${block}.gate.weight`, to: `${MEGATRON}.mlp.router.weight` },
    ...mlpRules(`${HF}.${block}.experts.{e}`, `${MEGATRON}.mlp.experts.local_experts.{e}`, names),
  ];
  return {
    megatron: (model) => [...decoderRules(model), ...(hasBlock(model, experts) ? routed : []), ...more(model)],
    transformers(model) {
      if (!hasBlock(model, experts)) return [];
      const count = settingsOf(model, experts)?.count;
      return [
        { rename: `*.${block}.gate.weight`, to: "*.mlp.gate.weight" },
        { concat: [gate, up], to: "*.mlp.experts.{e}.gate_up_proj", sizes: [1, 1] },
        { stack: "*.mlp.experts.{e}.gate_up_proj", to: "*.mlp.experts.gate_up_proj", count },
        { stack: down, to: "*.mlp.experts.down_proj", count },
      ];
    },
  };
}
