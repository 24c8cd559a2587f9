// How tensor-parallel ranks cut one tensor.
import { RestitchError } from "../../errors.ts";
import { formatShape, type Shape } from "../box.ts";
import { concat, narrow, split } from "../compose.ts";
import { assemble } from "../primitives.ts";
import type { Tensor } from "../tensor.ts";

export interface Cut {
  readonly axis: number;
  /** The relative lengths of what is fused along the axis: `[1, 1]` for gate and up. Each part is cut on its own. */
  readonly parts: readonly number[];
}

function partLengths(shape: Shape, { axis, parts }: Cut): number[] {
  const total = parts.reduce((sum, part) => sum + part, 0);
  return parts.map((part) => (shape[axis] * part) / total);
}

export function canCut(shape: Shape, cut: Cut, ranks: number): boolean {
  return partLengths(shape, cut).every((length) => length % ranks === 0);
}

/** One rank's share of every part, end to end. */
export function shardOf(tensor: Tensor, cut: Cut, rank: number, ranks: number): Tensor {
  if (!canCut(tensor.shape, cut, ranks))
    throw new RestitchError("invalid", `shape ${formatShape(tensor.shape)} cannot be cut over ${ranks} ranks`);
  const shares = split(tensor, cut.axis, partLengths(tensor.shape, cut)).map((part) => {
    const length = part.shape[cut.axis] / ranks;
    return narrow(part, cut.axis, rank * length, length);
  });
  return concat(shares, cut.axis);
}

/** The inverse of `shardOf`. A rank that is absent leaves a hole, and one that is repeated gives replicas. */
export function joinShards(shards: readonly (readonly [rank: number, Tensor])[], cut: Cut, ranks: number): Tensor {
  const [[, { dtype, shape }]] = shards;
  const lengths = partLengths(shape, cut);
  const placements = shards.flatMap(([rank, shard]) => {
    let partStart = 0;
    return split(shard, cut.axis, lengths).map((tensor, part) => {
      const offset = shape.map(() => 0).with(cut.axis, partStart + rank * lengths[part]);
      partStart += ranks * lengths[part];
      return { tensor, offset };
    });
  });
  return assemble(dtype, shape.with(cut.axis, shape[cut.axis] * ranks), placements);
}
