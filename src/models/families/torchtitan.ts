import type { Rule } from "../../rules/rule.ts";
import type { Architecture } from "../architecture.ts";
import { HEAD, renames } from "../family.ts";
import { attentionOf, HF } from "./decoder.ts";

const LAYER = "layers.{n}";

/** transformers rotates the two halves of a head against each other, and torchtitan neighbouring rows. */
function rotary(part: string, heads: number, headSize: number): Rule[] {
  const halves = [`${LAYER}.${part}.first`, `${LAYER}.${part}.second`];
  return [
    { split: `${HF}.self_attn.${part}_proj.weight`, to: halves, groups: heads },
    { concat: halves, to: `${LAYER}.attention.w${part}.weight`, sizes: [1, 1], groups: (heads * headSize) / 2 },
  ];
}

/** The names of Meta's reference Llama, which torchtitan keeps. */
export function torchtitanRules(model: Architecture): Rule[] {
  const { heads, keyValueHeads, headSize } = attentionOf(model);
  return [
    { rename: HEAD, to: "output.weight", optional: true },
    ...rotary("q", heads, headSize),
    ...rotary("k", keyValueHeads, headSize),
    ...renames({
      "model.embed_tokens.weight": "tok_embeddings.weight",
      "model.norm.weight": "norm.weight",
      [`${HF}.input_layernorm.weight`]: `${LAYER}.attention_norm.weight`,
      [`${HF}.post_attention_layernorm.weight`]: `${LAYER}.ffn_norm.weight`,
      [`${HF}.self_attn.{v,o}_proj.weight`]: `${LAYER}.attention.w{v,o}.weight`,
      [`${HF}.mlp.gate_proj.weight`]: `${LAYER}.feed_forward.w1.weight`,
      [`${HF}.mlp.down_proj.weight`]: `${LAYER}.feed_forward.w2.weight`,
      [`${HF}.mlp.up_proj.weight`]: `${LAYER}.feed_forward.w3.weight`,
    }),
  ];
}

export const NORMALIZE_TORCHTITAN: readonly Rule[] = [{ drop: "{freqs_cis,rope.freqs}" }, { drop: "train_state.*" }];
