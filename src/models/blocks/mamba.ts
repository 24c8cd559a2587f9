// The Mamba-2 mixer of Megatron's hybrid model.
import { eachLayer } from "../architecture.ts";
import { type Block, hybridPattern, normShapes, weightShapes } from "./block.ts";
import { type CutContext, columnParallel, type ModuleParameter, norm, ROWS, rowParallel } from "./module.ts";

export interface Mamba {
  readonly heads: number;
  readonly headSize: number;
  readonly groups: number;
  readonly stateSize: number;
}

/** Megatron has no argument for the width of the convolution. */
export const MAMBA_KERNEL = 4;
const SECTIONS = ["z", "x", "B", "C", "dt"];

/** A parameter that has these of the sections. */
function sectioned(start: number, end: number): ModuleParameter {
  const cut = ({ shapeOf }: CutContext) => {
    const [all, heads] = ["in_proj.weight", "A_log"].map((name) => shapeOf(name)?.[0]);
    const inner = shapeOf("out_proj.weight")?.[1];
    if (!all || !inner || !heads) return undefined;
    const states = (all - 2 * inner - heads) / 2;
    return { axis: 0, parts: [inner, inner, states, states, heads].slice(start, end) };
  };
  return { cut, sections: SECTIONS.slice(start, end), dividedBy: "mamba_num_groups" };
}

export const mamba: Block<Mamba> = {
  name: "mamba",
  symbol: "M",
  modules: [
    {
      name: "mixer",
      parameters: {
        conv1d_weight: { ...sectioned(1, 4), storedAs: "conv1d.weight" },
        conv1d_bias: { ...sectioned(1, 4), storedAs: "conv1d.bias" },
        dt_bias: { cut: ROWS },
        A_log: { cut: ROWS },
        D: { cut: ROWS },
      },
    },
    columnParallel("mixer.in_proj", sectioned(0, 5)),
    { name: "mixer.norm", parameters: { weight: { cut: ROWS } } },
    rowParallel("mixer.out_proj"),
    norm("norm", "mixer.in_proj"),
  ],
  readArgs(args, layers) {
    if (!hybridPattern(args)?.includes("M")) return undefined;
    const headSize = args.size("mamba_head_dim", 64);
    return {
      heads: args.size("mamba_num_heads", (2 * args.size("hidden_size")) / headSize),
      headSize,
      groups: args.size("mamba_num_groups", 8),
      stateSize: args.size("mamba_state_dim", 128),
      layers: eachLayer(layers),
    };
  },
  writeArgs: ({ heads, headSize, groups, stateSize }) => ({
    mamba_num_heads: heads,
    mamba_head_dim: headSize,
    mamba_num_groups: groups,
    mamba_state_dim: stateSize,
  }),
  shapes({ heads, headSize, groups, stateSize }, model) {
    const inner = heads * headSize;
    const mixed = inner + 2 * groups * stateSize;
    return {
      "mixer.conv1d_weight": [mixed, 1, MAMBA_KERNEL],
      "mixer.conv1d_bias": [mixed],
      "mixer.dt_bias": [heads],
      "mixer.A_log": [heads],
      "mixer.D": [heads],
      ...weightShapes("mixer.in_proj", [inner + mixed + heads, model.hiddenSize]),
      ...weightShapes("mixer.norm", [inner]),
      ...weightShapes("mixer.out_proj", [model.hiddenSize, inner]),
      ...normShapes("norm", model),
    };
  },
};
