/**
 * Whose names and fusions a model's weights have. `hf` is a published folder's, and `transformers` those of the model
 * in memory, which in transformers 5 has a layer's experts in one tensor. `torchtitan` is 0.2's, unless the source
 * has another release's.
 */
export type Naming =
  "hf" | "transformers" | "megatron" | "torchtitan" | "torchtitan-0.2" | "torchtitan-0.3" | "torchtitan-0.4";

export type TorchtitanRelease = "0.2" | "0.3" | "0.4";

export const NAMINGS: readonly Naming[] = [
  "hf",
  "transformers",
  "megatron",
  "torchtitan",
  "torchtitan-0.2",
  "torchtitan-0.3",
  "torchtitan-0.4",
];

/** Nothing, for a naming that is not torchtitan's. */
export function torchtitanRelease(naming: Naming | undefined): TorchtitanRelease | undefined {
  return naming?.startsWith("torchtitan") ? ((naming.split("-")[1] ?? "0.2") as TorchtitanRelease) : undefined;
}

const SIGNS: readonly (readonly [Naming, RegExp])[] = [
  [
    "megatron",
    /(^|\.)decoder\.layers\.(\d+\.)?(self_attention|mlp)\.linear_|^(model\.)?(language_model\.)?(embedding\.word_embeddings|decoder\.final_layernorm)\.weight$/,
  ],
  ["torchtitan-0.4", /^(model\.)?layers\.\d+\.attention\.(qkv_linear\.wqkv|inner_attention\.wkv_b)\.weight$/],
  [
    "torchtitan-0.3",
    /^(model\.)?layers\.\d+\.(attention\.qkv_linear\.wq\.weight$|moe\.routed_experts\.inner_experts\.)/,
  ],
  ["torchtitan-0.2", /^(model\.)?layers\.\d+\.attention\.(wq|wkv_b)\.weight$/],
  ["transformers", /\.mlp\.experts\.gate_up_proj$/],
];

/** Names that show no other sign are taken to be a Hugging Face model's own. */
export function namingOf(names: readonly string[]): Naming {
  return SIGNS.find(([, sign]) => names.some((name) => sign.test(name)))?.[0] ?? "hf";
}
