// The five structural transforms. They rewrite pieces and move no bytes; every layout and mapping is made of them.
import { RestitchError } from "../errors.ts";
import { type Box, fitsIn, formatBox, formatShape, intersect, type Shape, sameShape } from "./box.ts";
import { tilesExactly } from "./cover.ts";
import { asCut, changed, chunksWhere } from "./deferred.ts";
import type { DType } from "./dtype.ts";
import type { Change, Deferred } from "./source.ts";
import { copyOf, crop, cropAxis, type Piece, Tensor, withChange } from "./tensor.ts";

/** The elements inside `box`. */
export function slice(tensor: Tensor, box: Box): Tensor {
  if (!fitsIn(box, tensor.shape)) {
    throw new RestitchError("invalid", `${formatBox(box)} is not inside shape ${formatShape(tensor.shape)}`);
  }
  const { dtype, shape, deferred, listed } = tensor;
  if (!deferred) return new Tensor(dtype, box.size, cutTo(box)(listed));
  if (sameShape(box.size, shape)) return copyOf(tensor);
  const reached = chunksWhere(deferred, (piece) => intersect(piece, box) !== undefined);
  return sliceChunks(dtype, asCut(reached), box);
}

/** `slice`, given just the chunks that reach into the box. */
export function sliceChunks(dtype: DType, reached: Deferred, box: Box): Tensor {
  return new Tensor(dtype, box.size, changed(reached, cutTo(box)));
}

function cutTo(box: Box): Change {
  return (all) => {
    const pieces: Piece[] = [];
    for (const piece of all) {
      const shared = intersect(piece, box);
      if (!shared) continue;
      const { source, start, strides } = crop(piece, shared);
      const offset = shared.offset.map((at, axis) => at - box.offset[axis]);
      pieces.push({ offset, size: sameShape(shared.size, box.size) ? box.size : shared.size, source, start, strides });
    }
    return pieces;
  };
}

/** Axis `i` of the result is axis `order[i]` of `tensor`. */
export function permute(tensor: Tensor, order: readonly number[]): Tensor {
  if (order.length !== tensor.shape.length || !tensor.shape.every((_, axis) => order.includes(axis))) {
    throw new RestitchError("invalid", `${formatShape(order)} does not order the axes of ${formatShape(tensor.shape)}`);
  }
  return withChange(tensor, tensor.dtype, reordered(tensor.shape, order), permuting(order));
}

const reordered = (values: Shape, order: readonly number[]): number[] => order.map((axis) => values[axis]);

function permuting(order: readonly number[]): Change {
  return (pieces) =>
    pieces.map(({ offset, size, source, start, strides }) => ({
      offset: reordered(offset, order),
      size: reordered(size, order),
      source,
      start,
      strides: reordered(strides, order),
    }));
}

/** Makes two axes, of lengths `outer` and `inner`, from one. */
export function splitAxis(tensor: Tensor, axis: number, outer: number, inner: number): Tensor {
  if (!Number.isInteger(outer) || !Number.isInteger(inner) || outer * inner !== tensor.shape[axis]) {
    const shape = formatShape(tensor.shape);
    throw new RestitchError("invalid", `axis ${axis} of shape ${shape} cannot be split into ${outer} by ${inner}`);
  }
  const shape = tensor.shape.toSpliced(axis, 1, outer, inner);
  return withChange(tensor, tensor.dtype, shape, (pieces) => splitPieces(pieces, axis, inner));
}

function splitPieces(whole: readonly Piece[], axis: number, inner: number): Piece[] {
  const pieces: Piece[] = [];
  for (const { offset, size, source, start, strides } of whole) {
    const end = offset[axis] + size[axis];
    // At most three parts: the end of a row, whole rows, and the start of a row.
    for (let at = offset[axis]; at < end; ) {
      const column = at % inner;
      const columns = Math.min(inner - column, end - at);
      const rows = columns === inner ? Math.floor((end - at) / inner) : 1;
      pieces.push({
        offset: offset.toSpliced(axis, 1, (at - column) / inner, column),
        size: size.toSpliced(axis, 1, rows, columns),
        source,
        start: start + (at - offset[axis]) * strides[axis],
        strides: strides.toSpliced(axis, 1, strides[axis] * inner, strides[axis]),
      });
      at += rows * columns;
    }
  }
  return pieces;
}

/** Makes one axis from `axis` and the next. A piece that is not evenly spaced along the result becomes one per row. */
export function mergeAxes(tensor: Tensor, axis: number): Tensor {
  const inner = tensor.shape[axis + 1];
  if (axis < 0 || inner === undefined) {
    throw new RestitchError("invalid", `shape ${formatShape(tensor.shape)} has no axes ${axis} and ${axis + 1}`);
  }
  const shape = tensor.shape.toSpliced(axis, 2, tensor.shape[axis] * inner);
  return withChange(tensor, tensor.dtype, shape, (pieces) => mergePieces(pieces, axis, inner));
}

function mergePieces(pieces: readonly Piece[], axis: number, inner: number): Piece[] {
  const merge = ({ offset, size, source, start, strides }: Piece): Piece => ({
    offset: offset.toSpliced(axis, 2, offset[axis] * inner + offset[axis + 1]),
    size: size.toSpliced(axis, 2, size[axis] * size[axis + 1]),
    source,
    start,
    strides: strides.toSpliced(axis, 2, strides[inner === 1 ? axis : axis + 1]),
  });
  return pieces.flatMap((piece) => {
    const { size, strides } = piece;
    const even = size[axis + 1] === inner && (inner === 1 || strides[axis] === inner * strides[axis + 1]);
    if (even) return merge(piece);
    return Array.from({ length: size[axis] }, (_, row) => merge(cropAxis(piece, axis, row, 1)));
  });
}

export interface Placement {
  readonly tensor: Tensor;
  readonly offset: readonly number[];
}

/** Places tensors inside a larger one. Replicas and holes are allowed here, and judged by `exactCover`. */
export function assemble(dtype: DType, shape: Shape, parts: readonly Placement[]): Tensor {
  for (const { tensor, offset } of parts) {
    if (tensor.dtype !== dtype)
      throw new RestitchError("invalid", `a part is ${tensor.dtype}, and the tensor ${dtype}`);
    if (!fitsIn({ offset, size: tensor.shape }, shape)) {
      const part = `a part of shape ${formatShape(tensor.shape)} at ${formatShape(offset)}`;
      throw new RestitchError("invalid", `${part} is not inside shape ${formatShape(shape)}`);
    }
  }
  const filled = parts.filter(({ tensor }) => tensor.count > 0);
  const boxOf = ({ tensor, offset }: Placement): Box => ({ offset, size: tensor.shape });
  if (filled.every(({ tensor }) => tensor.deferred) && tilesExactly(shape, filled.map(boxOf))) {
    const moved = filled.flatMap(({ tensor, offset }) => changed(tensor.deferred as Deferred, movingBy(offset)));
    return new Tensor(dtype, shape, moved);
  }
  const pieces: Piece[] = [];
  for (const { tensor, offset } of filled) for (const piece of movingBy(offset)(tensor.pieces)) pieces.push(piece);
  return new Tensor(dtype, shape, pieces);
}

function movingBy(by: readonly number[]): Change {
  return (pieces) => pieces.map((piece) => ({ ...piece, offset: piece.offset.map((at, axis) => at + by[axis]) }));
}
