import { hasBlock, settingsOf } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import type { Family } from "../family.ts";
import { decoderRules, HF, MEGATRON, type MlpNames, mlpRules } from "./decoder.ts";

/** The rules of a decoder whose published files keep each expert apart, under the module `block`. */
export function expertRules(block: string, names: MlpNames): Family["rules"] {
  const [gate, up, down] = names.map((name) => `*.${block}.experts.{e}.${name}.weight`);
  return {
    megatron: (model) =>
      !hasBlock(model, experts)
        ? decoderRules(model)
        : [
            ...decoderRules(model),
            { rename: `${HF}.${block}.gate.weight`, to: `${MEGATRON}.mlp.router.weight` },
            ...mlpRules(`${HF}.${block}.experts.{e}`, `${MEGATRON}.mlp.experts.local_experts.{e}`, names),
          ],
    transformers: (model) =>
      !hasBlock(model, experts)
        ? []
        : [
            { rename: `*.${block}.gate.weight`, to: "*.mlp.gate.weight" },
            { concat: [gate, up], to: "*.mlp.experts.{e}.gate_up_proj", sizes: [1, 1] },
            {
              stack: "*.mlp.experts.{e}.gate_up_proj",
              to: "*.mlp.experts.gate_up_proj",
              count: settingsOf(model, experts)?.count,
            },
            { stack: down, to: "*.mlp.experts.down_proj", count: settingsOf(model, experts)?.count },
          ],
  };
}
