// Compiles the move of one strided block, from its source to its place in a tile.
import { rowMajorStrides } from "../tensor/box.ts";
import { DTYPES, itemSize } from "../tensor/dtype.ts";
import { type ConvertedSource, rootOf, type Source, type StoredSource } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import { gatherComputed } from "./formula.ts";
import type { Axis, GatherContext } from "./gather-context.ts";
import { CONVERSIONS, CONVERT, COPY } from "./program.ts";

/** Emits instructions that put elements of `source`, from `start` along `axes`, at arena address `at`. */
export function gather(
  batch: Batch,
  context: GatherContext,
  source: Source,
  start: number,
  axes: Axis[],
  at: number,
): void {
  if (source.kind === "converted") gatherConverted(batch, context, source, start, simplify(axes), at);
  else if ((source as StoredSource).bytes.formula) {
    gatherComputed(batch, context, gatherTensor, (source as StoredSource).bytes, { start, axes: simplify(axes), at });
  } else gatherStored(batch, context, source as StoredSource, start, simplify(axes), at);
}

/** Puts a whole tensor at arena address `at`, packed unless `spread` gives other strides. */
function gatherTensor(
  batch: Batch,
  context: GatherContext,
  { dtype, shape, pieces }: Tensor,
  at: number,
  spread = rowMajorStrides(shape),
): void {
  for (const { offset, size, source, start, strides } of pieces) {
    const axes = size.map((length, axis) => ({ length, from: strides[axis], to: spread[axis] }));
    const place = offset.reduce((sum, index, axis) => sum + index * spread[axis], 0);
    gather(batch, context, source, start, axes, at + place * itemSize(dtype));
  }
}

/** Reads into a work area, packed; converts there; and spreads the result out if its place is not contiguous. */
function gatherConverted(
  batch: Batch,
  context: GatherContext,
  source: ConvertedSource,
  start: number,
  axes: Axis[],
  at: number,
): void {
  const { tileBytes, wideTileBytes } = context.layout;
  const steps: ConvertedSource[] = [];
  for (let step: Source = source; step.kind === "converted"; step = step.from) steps.unshift(step);
  const widest = Math.max(itemSize(source.dtype), ...steps.map((step) => itemSize(step.from.dtype)));
  const count = countOf(axes);
  if (count * widest > tileBytes) {
    const outermost = axes.reduce((best, axis) => (axis.from > best.from ? axis : best));
    for (const [half, skip] of halves(axes, outermost)) {
      gather(
        batch,
        context,
        source,
        start + skip * outermost.from,
        half,
        at + skip * outermost.to * itemSize(source.dtype),
      );
    }
    return;
  }
  const packed = packedStrides(axes);
  let [work, spare] = [wideTileBytes + tileBytes, wideTileBytes + 2 * tileBytes];
  const intoWork = axes.map((axis, index) => ({ ...axis, to: packed[index] }));
  gather(batch, context, rootOf(source), start, intoWork, work);
  const contiguous = axes.every((axis, index) => axis.to === packed[index]);
  for (const step of steps) {
    const target = step === source && contiguous ? at : spare;
    const dtypes = [DTYPES.indexOf(step.from.dtype), DTYPES.indexOf(step.dtype)];
    batch.code.push(CONVERT, CONVERSIONS.indexOf(step.conversion), ...dtypes, target, work, count);
    [work, spare] = [target, work];
  }
  if (contiguous) return;
  const fromWork = axes.map((axis, index) => ({ ...axis, from: packed[index] }));
  copy(batch, fromWork, itemSize(source.dtype), work, at);
}

/** Reads runs of the source, straight into place if they are contiguous there, and else side by side into a work area. */
function gatherStored(
  batch: Batch,
  context: GatherContext,
  source: StoredSource,
  start: number,
  axes: Axis[],
  at: number,
): void {
  const size = itemSize(source.dtype);
  if (axes.length === 0 || (axes.length === 1 && axes[0].from === 1 && axes[0].to === 1)) {
    readChecked(batch, context, source, start * size, countOf(axes) * size, at);
    return;
  }
  // A run takes in axes, from the source's innermost, until one leaves too wide a gap.
  const outer = axes.toSorted((a, b) => b.from - a.from);
  const inner: Axis[] = [];
  let run = 1;
  while (outer.length > 0 && (outer[outer.length - 1].from - run) * size <= context.layout.maxGap) {
    const axis = outer.pop() as Axis;
    inner.unshift(axis);
    run += (axis.length - 1) * axis.from;
  }
  const readRuns = (runs: Axis[], into: number): void => {
    // For one reader, tracking many short claims would cost more than reading the range again for its check.
    const claims = runs.length === 0 || context.checks.get(source)?.shared;
    forEachIndex(runs, (from, to) => {
      if (claims) readChecked(batch, context, source, (start + from) * size, run * size, into + to * size);
      else batch.read(source.bytes, source.position + (start + from) * size, run * size, into + to * size);
    });
  };
  if (inner.length === 1 && inner[0].from === 1 && inner[0].to === 1) {
    readRuns(outer, at);
    return;
  }
  const { tileBytes, wideTileBytes: work } = context.layout;
  if (countOf(outer) * run * size > tileBytes) {
    const outermost = outer[0] ?? inner[0];
    for (const [half, skip] of halves(axes, outermost)) {
      gather(batch, context, source, start + skip * outermost.from, half, at + skip * outermost.to * size);
    }
    return;
  }
  const packed = packedStrides(outer).map((stride) => stride * run);
  readRuns(
    outer.map((axis, index) => ({ ...axis, to: packed[index] })),
    work,
  );
  copy(batch, [...outer.map((axis, index) => ({ ...axis, from: packed[index] })), ...inner], size, work, at);
}

/** Reads bytes of a source, and adds to its check those that no other read has. */
function readChecked(
  batch: Batch,
  { checks }: GatherContext,
  source: StoredSource,
  start: number,
  length: number,
  at: number,
): void {
  batch.read(source.bytes, source.position + start, length, at);
  const check = checks.get(source);
  if (!check) return;
  const claimed = check.claim(start, start + length);
  for (let index = 0; index < claimed.length; index += 2) {
    batch.sum(check, claimed[index], claimed[index + 1] - claimed[index], at + claimed[index] - start);
  }
}

/** Copies within the arena. The kernel takes two axes; choosing each side's innermost lets it transpose in blocks. */
function copy(batch: Batch, unordered: Axis[], size: number, source: number, target: number): void {
  const axes = simplify(unordered.toSorted((a, b) => b.to - a.to));
  const last = axes.at(-1);
  const run = last?.from === 1 && last.to === 1 ? (axes.pop() as Axis).length : 1;
  const unit = { length: 1, from: 0, to: 0 };
  const columns = axes.pop() ?? unit;
  const rows = axes.sort((a, b) => b.from - a.from).pop() ?? unit;
  // A column shard is read, and then checked on its way to its place.
  const isPacked = rows === unit && columns.from === run;
  if (isPacked && batch.spreadLastSum(target, source, run * size, columns.length, columns.to * size)) return;
  const grid = [rows, columns].flatMap(({ length, from, to }) => [length, to * size, from * size]);
  forEachIndex(axes, (from, to) =>
    batch.code.push(COPY, target + to * size, source + from * size, run * size, ...grid),
  );
}

/** Drops axes of length 1, and joins neighbours that are evenly spaced on both sides. */
function simplify(axes: readonly Axis[]): Axis[] {
  const result: Axis[] = [];
  for (const axis of axes) {
    if (axis.length === 1) continue;
    const previous = result.at(-1);
    if (previous?.from === axis.from * axis.length && previous.to === axis.to * axis.length) {
      result[result.length - 1] = { length: previous.length * axis.length, from: axis.from, to: axis.to };
    } else {
      result.push(axis);
    }
  }
  return result;
}

/** The two halves of a block along `cut`, each with how far along that axis it begins. */
function halves(axes: readonly Axis[], cut: Axis): [Axis[], number][] {
  const first = Math.ceil(cut.length / 2);
  const withLength = (length: number): Axis[] => axes.map((axis) => (axis === cut ? { ...cut, length } : axis));
  return [
    [withLength(first), 0],
    [withLength(cut.length - first), first],
  ];
}

function countOf(axes: readonly Axis[]): number {
  return axes.reduce((count, axis) => count * axis.length, 1);
}

function packedStrides(axes: readonly Axis[]): number[] {
  return axes.map((_, index) => countOf(axes.slice(index + 1)));
}

function forEachIndex(
  axes: readonly Axis[],
  visit: (from: number, to: number) => void,
  depth = 0,
  from = 0,
  to = 0,
): void {
  if (depth === axes.length) {
    visit(from, to);
    return;
  }
  const axis = axes[depth];
  for (let index = 0; index < axis.length; index++) {
    forEachIndex(axes, visit, depth + 1, from + index * axis.from, to + index * axis.to);
  }
}
