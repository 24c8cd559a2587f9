// The five structural transforms. They rewrite pieces and move no bytes; every layout and mapping is made of them.
import { RestitchError } from "../errors.ts";
import { type Box, fitsIn, formatBox, formatShape, intersect, type Shape, sameShape } from "./box.ts";
import type { DType } from "./dtype.ts";
import { crop, cropAxis, type Piece, Tensor } from "./tensor.ts";

/** The elements inside `box`. */
export function slice(tensor: Tensor, box: Box): Tensor {
  if (!fitsIn(box, tensor.shape)) {
    throw new RestitchError("invalid", `${formatBox(box)} is not inside shape ${formatShape(tensor.shape)}`);
  }
  const pieces: Piece[] = [];
  for (const piece of tensor.pieces) {
    const shared = intersect(piece, box);
    if (!shared) continue;
    const { source, start, strides } = crop(piece, shared);
    const offset = shared.offset.map((at, axis) => at - box.offset[axis]);
    pieces.push({ offset, size: sameShape(shared.size, box.size) ? box.size : shared.size, source, start, strides });
  }
  return new Tensor(tensor.dtype, box.size, pieces);
}

/** Axis `i` of the result is axis `order[i]` of `tensor`. */
export function permute(tensor: Tensor, order: readonly number[]): Tensor {
  if (order.length !== tensor.shape.length || !tensor.shape.every((_, axis) => order.includes(axis))) {
    throw new RestitchError("invalid", `${formatShape(order)} does not order the axes of ${formatShape(tensor.shape)}`);
  }
  const reorder = (values: readonly number[]): number[] => order.map((axis) => values[axis]);
  const pieces = tensor.pieces.map((piece) => ({
    ...piece,
    offset: reorder(piece.offset),
    size: reorder(piece.size),
    strides: reorder(piece.strides),
  }));
  return new Tensor(tensor.dtype, reorder(tensor.shape), pieces);
}

/** Makes two axes, of lengths `outer` and `inner`, from one. */
export function splitAxis(tensor: Tensor, axis: number, outer: number, inner: number): Tensor {
  if (!Number.isInteger(outer) || !Number.isInteger(inner) || outer * inner !== tensor.shape[axis]) {
    const shape = formatShape(tensor.shape);
    throw new RestitchError("invalid", `axis ${axis} of shape ${shape} cannot be split into ${outer} by ${inner}`);
  }
  const pieces: Piece[] = [];
  for (const { offset, size, source, start, strides } of tensor.pieces) {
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
  return new Tensor(tensor.dtype, tensor.shape.toSpliced(axis, 1, outer, inner), pieces);
}

/** Makes one axis from `axis` and the next. A piece that is not evenly spaced along the result becomes one per row. */
export function mergeAxes(tensor: Tensor, axis: number): Tensor {
  const inner = tensor.shape[axis + 1];
  if (axis < 0 || inner === undefined) {
    throw new RestitchError("invalid", `shape ${formatShape(tensor.shape)} has no axes ${axis} and ${axis + 1}`);
  }
  const merge = ({ offset, size, source, start, strides }: Piece): Piece => ({
    offset: offset.toSpliced(axis, 2, offset[axis] * inner + offset[axis + 1]),
    size: size.toSpliced(axis, 2, size[axis] * size[axis + 1]),
    source,
    start,
    strides: strides.toSpliced(axis, 2, strides[inner === 1 ? axis : axis + 1]),
  });
  const pieces = tensor.pieces.flatMap((piece) => {
    const { size, strides } = piece;
    const even = size[axis + 1] === inner && (inner === 1 || strides[axis] === inner * strides[axis + 1]);
    if (even) return merge(piece);
    return Array.from({ length: size[axis] }, (_, row) => merge(cropAxis(piece, axis, row, 1)));
  });
  return new Tensor(tensor.dtype, tensor.shape.toSpliced(axis, 2, tensor.shape[axis] * inner), pieces);
}

export interface Placement {
  readonly tensor: Tensor;
  readonly offset: readonly number[];
}

/** Places tensors inside a larger one. Replicas and holes are allowed here, and judged by `exactCover`. */
export function assemble(dtype: DType, shape: Shape, parts: Iterable<Placement>): Tensor {
  const pieces: Piece[] = [];
  for (const { tensor, offset } of parts) {
    if (tensor.dtype !== dtype)
      throw new RestitchError("invalid", `a part is ${tensor.dtype}, and the tensor ${dtype}`);
    if (!fitsIn({ offset, size: tensor.shape }, shape)) {
      const part = `a part of shape ${formatShape(tensor.shape)} at ${formatShape(offset)}`;
      throw new RestitchError("invalid", `${part} is not inside shape ${formatShape(shape)}`);
    }
    for (const piece of tensor.pieces) pieces.push({ ...piece, offset: piece.offset.map((at, i) => at + offset[i]) });
  }
  return new Tensor(dtype, shape, pieces);
}
