import { type Architecture, eachLayer } from "../architecture.ts";
import type { Fields } from "../fields.ts";
import { type Block, normShapes, type Shapes, weightShapes } from "./block.ts";
import { type CutContext, columnParallel, type Module, norm, ROWS, rowParallel, type Sharding } from "./module.ts";

export interface Mlp {
  /** Its inner width. */
  readonly ffnSize: number;
}

export const MLP_NORM = norm("pre_mlp_layernorm", "mlp.linear_fc1");
const POST_NORM = norm("mlp.linear_fc2.post_layernorm");

export const mlp: Block<Mlp> = {
  name: "mlp",
  symbol: "-",
  modules: [MLP_NORM, ...mlpModules("mlp"), POST_NORM],
  readArgs: (args, layers) => ({ ffnSize: readFfnSize(args), layers: eachLayer(layers) }),
  writeArgs: ({ ffnSize }) => ({ ffn_hidden_size: ffnSize }),
  shapes: ({ ffnSize }, model) => ({
    ...normShapes(MLP_NORM.name, model),
    ...mlpShapes("mlp", ffnSize, model),
    ...(model.sandwichNorms && normShapes(POST_NORM.name, model)),
  }),
};

export function readFfnSize(args: Fields): number {
  return args.size("ffn_hidden_size", 4 * args.size("hidden_size"));
}

export function mlpModules(parent: string): Module[] {
  return [columnParallel(`${parent}.linear_fc1`, { cut: firstLinearCut }), rowParallel(`${parent}.linear_fc2`)];
}

export function mlpShapes(parent: string, size: number, { activation, hiddenSize, bias }: Architecture): Shapes {
  return {
    ...weightShapes(`${parent}.linear_fc1`, [activation.endsWith("glu") ? 2 * size : size, hiddenSize], bias === "all"),
    ...weightShapes(`${parent}.linear_fc2`, [hiddenSize, size], bias === "all"),
  };
}

/** The shapes tell whether an MLP is gated, whatever its activation is called. Gate and up are then cut apart. */
function firstLinearCut({ args, shape: [rows], shapeOf }: CutContext): Sharding | undefined {
  const isInterleaved = args.get("moe_mlp_glu_interleave_size") ?? args.get("moe_shared_expert_glu_interleave_size");
  const width = shapeOf("linear_fc2.weight")?.[1];
  if (isInterleaved || width === undefined) return undefined;
  return rows === width ? ROWS : rows === 2 * width ? { axis: 0, parts: [1, 1] } : undefined;
}
