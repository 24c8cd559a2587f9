import { type Box, volume } from "../tensor/box.ts";
import { sweep } from "../tensor/compose.ts";
import type { Piece, Tensor } from "../tensor/tensor.ts";

/** A box that is contiguous in row-major order, with the pieces that reach into it. */
export interface Tile extends Box {
  readonly pieces: readonly Piece[];
}

/** Cuts a tensor, in order, into tiles of at most `limit` elements. Time is near linear in tiles and pieces. */
export function* tiles({ shape, pieces, count }: Tensor, limit: number): Generator<Tile> {
  if (count > 0) yield* cut(shape, { offset: shape.map(() => 0), size: shape, pieces }, 0, limit);
}

function* cut(shape: readonly number[], tile: Tile, axis: number, limit: number): Generator<Tile> {
  const count = volume(tile.size);
  if (count <= limit) {
    yield tile;
    return;
  }
  const step = Math.max(1, Math.floor(limit / (count / shape[axis])));
  const within = sweep(tile.pieces, axis);
  for (let start = 0; start < shape[axis]; start += step) {
    const length = Math.min(step, shape[axis] - start);
    const [offset, size] = [tile.offset.with(axis, start), tile.size.with(axis, length)];
    yield* cut(shape, { offset, size, pieces: within(start, start + length) }, axis + 1, limit);
  }
}
