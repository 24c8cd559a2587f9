// Everyday transforms, composed from the primitives.
import { RestitchError } from "../errors.ts";
import { type Box, formatShape, isShape, type Shape, sameShape, volume } from "./box.ts";
import { piecesByPart } from "./deferred-parts.ts";
import { assemble, mergeAxes, slice, sliceChunks, splitAxis } from "./primitives.ts";
import type { Change } from "./source.ts";
import { Tensor, withChange } from "./tensor.ts";

/** `length` indexes of one axis, from `start`. */
export function narrow(tensor: Tensor, axis: number, start: number, length: number): Tensor {
  assertAxis(tensor, axis);
  return slice(tensor, bandOf(tensor.shape, axis, start, length));
}

function bandOf(shape: Shape, axis: number, start: number, length: number): Box {
  const [offset, size] = [shape.map(() => 0), shape.slice()];
  offset[axis] = start;
  size[axis] = length;
  return { offset, size };
}

/** One index of an axis, without that axis. */
export function select(tensor: Tensor, axis: number, index: number): Tensor {
  return reshape(narrow(tensor, axis, index, 1), tensor.shape.toSpliced(axis, 1));
}

/** Cuts an axis into consecutive parts of the given lengths, in time near linear in pieces and parts. */
export function split(tensor: Tensor, axis: number, lengths: readonly number[]): Tensor[] {
  const partAt = splitter(tensor, axis, lengths);
  return lengths.map((_, part) => partAt(part));
}

/** `split`, with the parts given by number. Those that are deferred are made anew at each call. */
export function splitter(tensor: Tensor, axis: number, lengths: readonly number[]): (part: number) => Tensor {
  assertAxis(tensor, axis);
  const { dtype, shape, deferred } = tensor;
  const bounds = new Array<number>(lengths.length + 1).fill(0);
  for (const [part, length] of lengths.entries()) bounds[part + 1] = bounds[part] + length;
  if (bounds.at(-1) !== shape[axis] || !isShape(lengths)) {
    const whole = `axis ${axis} of ${formatShape(shape)}`;
    throw new RestitchError(
      "invalid",
      `parts of ${lengths.join(" + ")} ${isShape(lengths) ? "do not add up to" : "cannot be cut from"} ${whole}`,
    );
  }
  const boxOf = (part: number): Box => bandOf(shape, axis, bounds[part], bounds[part + 1] - bounds[part]);
  const reachedBy = deferred && piecesByPart(deferred, axis, bounds);
  if (reachedBy) return (part) => sliceChunks(dtype, reachedBy(part), boxOf(part));
  const within = sweep(tensor.pieces, axis);
  const parts = lengths.map((_, part) =>
    slice(new Tensor(dtype, shape, within(bounds[part], bounds[part + 1])), boxOf(part)),
  );
  return (part) => parts[part];
}

export function concat(parts: readonly Tensor[], axis: number): Tensor {
  const [first] = parts;
  assertAxis(first, axis);
  let length = 0;
  const placements = parts.map((tensor) => {
    if (tensor.shape.length <= axis || !sameShape(tensor.shape.with(axis, 0), first.shape.with(axis, 0))) {
      const shapes = `${formatShape(first.shape)} and ${formatShape(tensor.shape)}`;
      throw new RestitchError("invalid", `shapes ${shapes} cannot be joined on axis ${axis}`);
    }
    const offset = first.shape.map(() => 0).with(axis, length);
    length += tensor.shape[axis];
    return { tensor, offset };
  });
  return assemble(first.dtype, first.shape.with(axis, length), placements);
}

/** Joins tensors of one shape along a new axis. */
export function stack(parts: readonly Tensor[], axis = 0): Tensor {
  return concat(
    parts.map((part) => reshape(part, part.shape.toSpliced(axis, 0, 1))),
    axis,
  );
}

/** The same row-major elements under another shape. Only the axes that change are touched, which keeps pieces few. */
export function reshape(tensor: Tensor, shape: Shape): Tensor {
  if (volume(shape) !== tensor.count) {
    throw new RestitchError("invalid", `shape ${formatShape(tensor.shape)} cannot become ${formatShape(shape)}`);
  }
  if (tensor.count === 0) return new Tensor(tensor.dtype, shape, []);
  let result = withUnitAxes(
    tensor,
    tensor.shape.filter((length) => length > 1),
  );
  for (const [axis, length] of shape.filter((each) => each > 1).entries()) {
    while (result.shape[axis] % length !== 0) result = mergeAxes(result, axis);
    if (result.shape[axis] > length) result = splitAxis(result, axis, length, result.shape[axis] / length);
  }
  return withUnitAxes(result, shape);
}

/** Reshapes to a shape that differs only in axes of length 1. */
function withUnitAxes(tensor: Tensor, shape: Shape): Tensor {
  if (sameShape(tensor.shape, shape)) return tensor;
  const longAxes = [...tensor.shape.keys()].filter((axis) => tensor.shape[axis] > 1);
  const origins = shape.map((length) => (length > 1 ? longAxes.shift() : undefined));
  return withChange(tensor, tensor.dtype, shape, takingAxes(origins));
}

/** Axis `i` of the result is axis `origins[i]`, or else has length 1. */
function takingAxes(origins: readonly (number | undefined)[]): Change {
  const pick = (values: Shape, unit: number): number[] =>
    origins.map((axis) => (axis === undefined ? unit : values[axis]));
  return (pieces) =>
    pieces.map(({ offset, size, source, start, strides }) => ({
      offset: pick(offset, 0),
      size: pick(size, 1),
      source,
      start,
      strides: pick(strides, 0),
    }));
}

/** Finds the boxes that reach into `[start, end)` on one axis, for ranges that are asked for in rising order. */
export function sweep<T extends Box>(boxes: readonly T[], axis: number): (start: number, end: number) => T[] {
  const waiting = boxes.toSorted((a, b) => a.offset[axis] - b.offset[axis]);
  let next = 0;
  let active: T[] = [];
  return (start, end) => {
    const reaches = (box: T): boolean => box.offset[axis] + box.size[axis] > start;
    active = active.filter(reaches);
    for (; next < waiting.length && waiting[next].offset[axis] < end; next++) {
      if (reaches(waiting[next])) active.push(waiting[next]);
    }
    return active;
  };
}

function assertAxis({ shape }: Tensor, axis: number): void {
  if (shape[axis] === undefined) throw new RestitchError("invalid", `shape ${formatShape(shape)} has no axis ${axis}`);
}
