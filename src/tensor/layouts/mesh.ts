// Which box of a tensor each rank of a device mesh holds, as DTensor cuts it.
import { RestitchError } from "../../errors.ts";
import { type Box, formatShape, isShape, volume } from "../box.ts";

/** What one dimension of a mesh does to a tensor: repeats it, or cuts the axis `shard`. */
export type MeshPlacement = "replicate" | { readonly shard: number };

/** One rank's place in a mesh, and how the mesh cuts a tensor. */
export interface MeshLayout {
  /** The number of ranks along each dimension. Ranks count along the last dimension first. */
  readonly mesh: readonly number[];
  /** One for each dimension of the mesh. They apply in order, so a later one cuts what an earlier one left. */
  readonly placements: readonly MeshPlacement[];
  /** The rank whose box is wanted. */
  readonly rank: number;
}

/**
 * The box of a tensor that a rank holds. An axis that does not divide evenly is cut as by `torch.chunk`: the last
 * shards are short or empty.
 */
export function meshBox(shape: readonly number[], { mesh, placements, rank }: MeshLayout): Box {
  if (!isShape(mesh) || !Number.isInteger(rank) || rank < 0 || rank >= volume(mesh)) {
    throw new RestitchError("invalid", `a mesh of ${formatShape(mesh)} has no rank ${rank}`);
  }
  if (placements.length !== mesh.length) {
    const reason = `a mesh of ${formatShape(mesh)} needs ${mesh.length} placements, not ${placements.length}`;
    throw new RestitchError("invalid", reason);
  }
  const offset = shape.map(() => 0);
  const size = [...shape];
  for (const [dimension, placement] of placements.entries()) {
    if (placement === "replicate") continue;
    const axis = placement.shard < 0 ? placement.shard + shape.length : placement.shard;
    if (size[axis] === undefined) {
      throw new RestitchError("invalid", `shape ${formatShape(shape)} has no axis ${placement.shard} to shard`);
    }
    const index = Math.floor(rank / volume(mesh.slice(dimension + 1))) % mesh[dimension];
    const each = Math.ceil(size[axis] / mesh[dimension]);
    const start = Math.min(index * each, size[axis]);
    offset[axis] += start;
    size[axis] = Math.min(each, size[axis] - start);
  }
  return { offset, size };
}
