/**
 * Whose names and fusions a model's weights have. `hf` is a published folder's, and `transformers` those of the model
 * in memory, which in transformers 5 has a layer's experts in one tensor.
 */
export type Naming = "hf" | "transformers" | "megatron" | "torchtitan";

export const NAMINGS: readonly Naming[] = ["hf", "transformers", "megatron", "torchtitan"];

const SIGNS: readonly (readonly [Naming, RegExp])[] = [
  [
    "megatron",
    /(^|\.)decoder\.layers\.(\d+\.)?(self_attention|mlp)\.linear_|^(model\.)?(language_model\.)?(embedding\.word_embeddings|decoder\.final_layernorm)\.weight$/,
  ],
  ["torchtitan", /^(model\.)?layers\.\d+\.attention\.(qkv_linear\.)?wq\.weight$/],
  ["transformers", /\.mlp\.experts\.gate_up_proj$/],
];

/** Names that show no other sign are taken to be a Hugging Face model's own. */
export function namingOf(names: readonly string[]): Naming {
  return SIGNS.find(([, sign]) => names.some((name) => sign.test(name)))?.[0] ?? "hf";
}
