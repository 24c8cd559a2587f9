// Multi-token prediction: layers after the decoder that each predict one token further. The logits do not use them.
import { type Architecture, eachLayer, type Layers } from "../architecture.ts";
import { normShapes, type Stack, weightShapes } from "./block.ts";
import { columnParallel, norm } from "./module.ts";

export const mtpStack: Stack = {
  name: "mtp",
  stage: "last",
  layoutSymbol: "m",
  copiesEmbedding: true,
  isStacked: () => false,
  wrapper: {
    before: [norm("enorm"), norm("hnorm"), columnParallel("eh_proj")],
    child: "mtp_model_layer",
    childStoredAs: "transformer_layer",
    after: [norm("final_layernorm")],
    shapes: (model) => ({
      ...normShapes("enorm", model),
      ...normShapes("hnorm", model),
      ...weightShapes("eh_proj", [model.hiddenSize, 2 * model.hiddenSize]),
      ...normShapes("final_layernorm", model),
    }),
  },
  readArgs(args, decoder) {
    const count = args.number("mtp_num_layers", 0);
    return count > 0 ? likeLastLayer(decoder, args.flag("mtp_use_repeated_layer") ? 1 : count) : undefined;
  },
  writeArgs: ({ count }) => ({ mtp_num_layers: count }),
};

function likeLastLayer(decoder: Layers, count: number): Layers {
  const blocks = Object.entries(decoder.blocks).map(([name, settings]) => [
    name,
    { ...settings, layers: eachLayer(count, () => settings.layers[decoder.count - 1]) },
  ]);
  return { count, blocks: Object.fromEntries(blocks) };
}

/** Call it once the decoder is complete. */
export function withMtp(model: Architecture, count: number): Architecture {
  const { mtp: _, ...stacks } = model.stacks;
  return { ...model, stacks: count > 0 ? { ...stacks, mtp: likeLastLayer(stacks.decoder, count) } : stacks };
}

export const mtpLayersOf = (model: Architecture): number => model.stacks.mtp?.count ?? 0;

/** A config or `args` may count such layers although the weights lack them, as after transformers has saved a model. */
export function withStoredMtp(model: Architecture, names: Iterable<string>): Architecture {
  return [...names].some((name) => /^mtp[._]|\.eh_proj\./.test(name)) ? model : withMtp(model, 0);
}
