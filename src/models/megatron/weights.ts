// The weights of Megatron-Core's GPT model. Every family's own follow from these, by its rules in reverse.

import type { Rule } from "../../rules/rule.ts";
import type { Shape } from "../../tensor/box.ts";
import type { Architecture } from "../architecture.ts";

export const MEGATRON_EMBEDDING = "embedding.word_embeddings.weight";

/** With the output layer even where it is tied, and under the local spec's names. */
export function megatronShapes(model: Architecture): Map<string, Shape> {
  const { hiddenSize, heads, keyValueHeads, headSize, experts } = model;
  const shapes = new Map<string, Shape>();
  const add = (module: string, shape: Shape, biased: boolean): void => {
    shapes.set(`${module}.weight`, shape);
    if (biased) shapes.set(`${module}.bias`, [shape[0]]);
  };
  const norm = (module: string, size = hiddenSize): void => add(module, [size], model.norm === "layer");
  const mlp = (module: string, size: number): void => {
    add(`${module}.linear_fc1`, [model.activation === "swiglu" ? 2 * size : size, hiddenSize], model.bias === "all");
    add(`${module}.linear_fc2`, [hiddenSize, size], model.bias === "all");
  };

  shapes.set(MEGATRON_EMBEDDING, [model.vocabulary, hiddenSize]);
  if (!model.rope) add("embedding.position_embeddings", [model.maxPositions, hiddenSize], false);
  for (let index = 0; index < model.layers; index++) {
    const layer = `decoder.layers.${index}`;
    norm(`${layer}.input_layernorm`);
    add(
      `${layer}.self_attention.linear_qkv`,
      [(heads + 2 * keyValueHeads) * headSize, hiddenSize],
      model.bias !== "none",
    );
    add(`${layer}.self_attention.linear_proj`, [hiddenSize, heads * headSize], model.bias === "all");
    if (model.qkNorm) for (const part of ["q", "k"]) norm(`${layer}.self_attention.${part}_layernorm`, headSize);
    norm(`${layer}.pre_mlp_layernorm`);
    if (!experts?.layers[index]) {
      mlp(`${layer}.mlp`, model.ffnSize);
      continue;
    }
    add(`${layer}.mlp.router`, [experts.count, hiddenSize], false);
    for (let expert = 0; expert < experts.count; expert++)
      mlp(`${layer}.mlp.experts.local_experts.${expert}`, experts.ffnSize);
  }
  norm("decoder.final_layernorm");
  add("output_layer", [model.vocabulary, hiddenSize], false);
  return shapes;
}

/** From Transformer Engine's names to the local spec's, and from a padded vocabulary to the true one. */
export function megatronTidy({ vocabulary }: Architecture): Rule[] {
  return [
    { drop: "*._extra_state*" },
    { rename: "*.self_attention.linear_qkv.layer_norm_{kind}", to: "*.input_layernorm.{kind}" },
    { rename: "*.mlp.linear_fc1.layer_norm_{kind}", to: "*.pre_mlp_layernorm.{kind}" },
    { rename: "*.experts.linear_{fc}.{weight,bias}{e}", to: "*.experts.local_experts.{e}.linear_{fc}.{weight,bias}" },
    { trim: "{embedding.word_embeddings,output_layer}.weight", length: vocabulary },
  ];
}
