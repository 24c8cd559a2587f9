// How Megatron's tensor parallelism cuts each parameter.
import { RestitchError } from "../../errors.ts";
import type { Shape } from "../../tensor/box.ts";
import type { Cut } from "../../tensor/layouts/tensor-parallel.ts";
import type { Args } from "./args.ts";

const ROWS: Cut = { axis: 0, parts: [1] };
const COLUMNS: Cut = { axis: 1, parts: [1] };
const GATE_AND_UP: Cut = { axis: 0, parts: [1, 1] };

const RULES: readonly [RegExp, Cut | "replicated"][] = [
  [/(^|\.)(word_embeddings|output_layer|linear_qkv)\.(weight|bias)$|\.softmax_offset$/, ROWS],
  [/\.(linear_proj|linear_fc2)\.weight$/, COLUMNS],
  [/\.(linear_proj|linear_fc2)\.bias$|\.layer_norm_(weight|bias)$|_layernorm\.(weight|bias)$/, "replicated"],
  [/\.position_embeddings\.weight$|\.router\.\w+$|\.shared_experts\.gate_weight$|\.inv_freq$/, "replicated"],
];

/** Gives the shape of any parameter, be it whole or one rank's. */
type ShapeOf = (name: string) => Shape | undefined;

export function findCut(name: string, shapeOf: ShapeOf, args: Args): Cut | "replicated" | undefined {
  return RULES.find(([pattern]) => pattern.test(name))?.[1] ?? firstLinearCut(name, shapeOf, args);
}

export function cutOf(name: string, shapeOf: ShapeOf, args: Args): Cut | "replicated" {
  const rule = findCut(name, shapeOf, args);
  if (rule) return rule;
  throw new RestitchError("unsupported", "no rule says how tensor parallelism cuts it, and it may be fused", {
    tensor: name,
    hint: "The torch_dist format holds whole tensors, and needs no rule",
  });
}

/** The shapes tell whether an MLP is gated, whatever its activation is called. */
function firstLinearCut(name: string, shapeOf: ShapeOf, args: Args): Cut | undefined {
  const mlp = /^(.*\.)linear_fc1\.(?:weight|bias)$/.exec(name)?.[1];
  const isInterleaved = args.get("moe_mlp_glu_interleave_size") ?? args.get("moe_shared_expert_glu_interleave_size");
  if (mlp === undefined || isInterleaved) return undefined;
  const [rows, width] = [shapeOf(name)?.[0], shapeOf(`${mlp}linear_fc2.weight`)?.[1]];
  if (width === undefined) return undefined;
  return rows === width ? ROWS : rows === 2 * width ? GATE_AND_UP : undefined;
}
