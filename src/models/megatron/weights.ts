// The weights of Megatron-Core's GPT model. Every family's own follow from these, by its rules in reverse.

import type { Rule } from "../../rules/rule.ts";
import type { Shape } from "../../tensor/box.ts";
import type { Architecture } from "../architecture.ts";
import type { Shapes } from "../blocks/block.ts";
import { BLOCKS, MODEL_PARTS } from "../blocks/registry.ts";
import { languagePrefix, VISION_PARTS } from "../blocks/vision.ts";

/** With the output layer even where it is tied, and under the local spec's names. */
export function megatronShapes(model: Architecture): Map<string, Shape> {
  const found = new Map<string, Shape>();
  const add = (prefix: string, shapes: Shapes = {}): void => {
    for (const [name, shape] of Object.entries(shapes)) found.set(prefix + name, shape);
  };
  for (const part of MODEL_PARTS) {
    const root = VISION_PARTS.includes(part) ? "" : languagePrefix(model);
    add(root, part.shapes?.(model));
    if (!("isStacked" in part)) continue;
    const { count = 0, blocks } = model.stacks[part.name] ?? {};
    for (let index = 0; index < count; index++) {
      const layer = `${root}${part.name}.layers.${index}.`;
      add(layer, part.wrapper?.shapes(model));
      for (const block of BLOCKS.filter(({ name }) => blocks[name]?.layers[index]))
        add(part.wrapper ? `${layer}${part.wrapper.child}.` : layer, block.shapes?.(blocks[block.name], model));
    }
  }
  return found;
}

/** From Transformer Engine's names to the local spec's, and from a padded vocabulary to the true one. */
export function normalizeMegatron(model: Architecture): Rule[] {
  const [{ vocabulary, stacks }, root] = [model, languagePrefix(model)];
  const norms = BLOCKS.filter(({ name }) => Object.values(stacks).some(({ blocks }) => name in blocks))
    .flatMap(({ modules }) => modules)
    .filter(({ fusedInto }) => fusedInto);
  return [
    { drop: "*._extra_state*" },
    ...Array.from(new Set(norms), ({ name, fusedInto }) => ({
      rename: `*.${fusedInto}.layer_norm_{kind}`,
      to: `*.${name}.{kind}`,
    })),
    { rename: `${root}mtp.layers.{n}.transformer_layer.*`, to: `${root}mtp.layers.{n}.mtp_model_layer.*` },
    { rename: "*.mixer.conv1d.{kind}", to: "*.mixer.conv1d_{kind}" },
    { drop: "*.router.local_tokens_per_expert" },
    { rename: "*.experts.linear_{fc}.{weight,bias}{e}", to: "*.experts.local_experts.{e}.linear_{fc}.{weight,bias}" },
    { trim: `${root}{embedding.word_embeddings,output_layer}.weight`, length: vocabulary },
  ];
}
