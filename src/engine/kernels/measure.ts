// Loops that sum up elements in the arena. Each first rules out the usual case at the speed of memory.
import { type DType, isComplex, itemSize } from "../../tensor/dtype.ts";
import { type Element, elementReader } from "../../tensor/elements.ts";
import { canCast } from "./cast.ts";
import type { Kernels } from "./interface.ts";

/** Packed elements in the arena. */
export interface Run {
  readonly dtype: DType;
  readonly at: number;
}

/** Arena bytes that a loop may overwrite, aligned to 8. */
export interface WorkArea {
  readonly at: number;
  readonly length: number;
}

/** Widened elements stay in the first-level cache. */
const MAX_BLOCK = 2048;

function bytesOf({ arena }: Kernels, { dtype, at }: Run, count: number): Uint8Array {
  return arena.subarray(at, at + count * itemSize(dtype));
}

/** Some of a run's elements as float64, placed at `work` unless they are that already. */
function widen(kernels: Kernels, { dtype, at }: Run, skip: number, count: number, work: number): Float64Array {
  const from = at + skip * itemSize(dtype);
  if (dtype !== "float64") kernels.convert("cast", dtype, "float64", work, from, count);
  return new Float64Array(kernels.arena.buffer, kernels.arena.byteOffset + (dtype === "float64" ? from : work), count);
}

/** Two NaNs are equal. A NaN and a number are infinitely far apart. */
function distance(x: number, y: number): number {
  const gap = Math.abs(x - y);
  if (!Number.isNaN(gap)) return gap;
  return x === y || (Number.isNaN(x) && Number.isNaN(y)) ? 0 : Number.POSITIVE_INFINITY;
}

function elementDistance(x: Element, y: Element): number {
  if (Array.isArray(x) || Array.isArray(y)) {
    const [p, q] = [x, y].map((element) => (Array.isArray(element) ? element : [Number(element), 0]));
    return Math.hypot(distance(p[0], q[0]), distance(p[1], q[1]));
  }
  const isInteger = (element: Element): boolean => typeof element === "bigint" || Number.isInteger(element);
  const needsBigInt = (typeof x === "bigint" || typeof y === "bigint") && isInteger(x) && isInteger(y);
  return needsBigInt ? Math.abs(Number(BigInt(x) - BigInt(y))) : distance(Number(x), Number(y));
}

/** Adds a difference to `found`: the count, the greatest absolute one and its index, the greatest relative one and its index. */
function note(found: Float64Array, index: number, gap: number, magnitude: number, atol: number, rtol: number): void {
  const isInfinite = gap === Number.POSITIVE_INFINITY;
  if (!isInfinite && gap <= atol + rtol * magnitude) return;
  found[0]++;
  if (gap > found[1]) {
    found[1] = gap;
    found[2] = index;
  }
  const relative = isInfinite ? gap : gap / magnitude;
  if (relative > found[3]) {
    found[3] = relative;
    found[4] = index;
  }
}

function compareBlock(
  found: Float64Array,
  xs: Float64Array,
  ys: Float64Array,
  skip: number,
  atol: number,
  rtol: number,
): void {
  for (let index = 0; index < xs.length; index++) {
    const gap = distance(xs[index], ys[index]);
    if (gap !== 0) note(found, skip + index, gap, Math.abs(ys[index]), atol, rtol);
  }
}

export const GAP_RESULTS = 5;

/** Sums up, as `note` lays out, the elements for which `|a - b| > atol + rtol × |b|`. */
export function measureGaps(
  kernels: Kernels,
  a: Run,
  b: Run,
  count: number,
  atol: number,
  rtol: number,
  work: WorkArea,
): Float64Array {
  const found = new Float64Array(GAP_RESULTS);
  const [left, right] = [bytesOf(kernels, a, count), bytesOf(kernels, b, count)];
  if (a.dtype === b.dtype && Buffer.compare(left, right) === 0) return found;
  if (canCast(a.dtype, "float64") && canCast(b.dtype, "float64")) {
    const block = Math.min(MAX_BLOCK, work.length / 16);
    for (let skip = 0; skip < count; skip += block) {
      const some = Math.min(block, count - skip);
      const [xs, ys] = [widen(kernels, a, skip, some, work.at), widen(kernels, b, skip, some, work.at + 8 * block)];
      compareBlock(found, xs, ys, skip, atol, rtol);
    }
    return found;
  }
  const [leftAt, rightAt] = [elementReader(a.dtype, left), elementReader(b.dtype, right)];
  for (let index = 0; index < count; index++) {
    const gap = elementDistance(leftAt(index), rightAt(index));
    if (gap !== 0) note(found, index, gap, elementDistance(rightAt(index), 0), atol, rtol);
  }
  return found;
}

/** The exponent bits, in a 32-bit word, of the types whose NaNs and infinities have them all set. */
const EXPONENTS: Partial<Record<DType, number>> = {
  float32: 0x7f800000,
  complex64: 0x7f800000,
  bfloat16: 0x7f807f80,
  float16: 0x7c007c00,
  complex32: 0x7c007c00,
  float8_e5m2: 0x7c7c7c7c,
  float8_e4m3fn: 0x7f7f7f7f,
};

export const NON_FINITE_RESULTS = 6;

/** For NaN, positive infinity and negative infinity in turn: how many there are, and the index of the first. */
export function measureNonFinite(kernels: Kernels, run: Run, count: number): Float64Array {
  const found = new Float64Array(NON_FINITE_RESULTS);
  const bytes = bytesOf(kernels, run, count);
  const mask = EXPONENTS[run.dtype];
  const words = bytes.length >> 2;
  const finite = mask && !kernels.hasFullExponent(run.at, words, mask) ? (4 * words) / itemSize(run.dtype) : 0;
  const at = elementReader(run.dtype, bytes);
  for (let index = finite; index < count; index++) {
    const element = at(index);
    const value = isComplex(run.dtype)
      ? ((element as number[]).find((part) => !Number.isFinite(part)) ?? 0)
      : (element as number);
    if (Number.isFinite(value)) continue;
    const kind = Number.isNaN(value) ? 0 : value > 0 ? 2 : 4;
    if (found[kind]++ === 0) found[kind + 1] = index;
  }
  return found;
}

function sumOfSquares(values: Float32Array, first: number, rows: number, columns: number, rowStride: number): number {
  let sum = 0;
  for (let row = 0, start = first; row < rows; row++, start += rowStride) {
    for (let index = start; index < start + columns; index++) sum += values[index] * values[index];
  }
  return sum;
}

/**
 * Appends to `results` the greatest magnitude, or else the sum of squares, of each block of a packed float32 matrix.
 * The other arguments are those of `Kernels.scaleBlocks`.
 */
export function measureBlocks(
  kernels: Kernels,
  isGreatest: boolean,
  [at, rows, columns, blockRows, blockColumns, firstRow, firstColumn]: Float64Array,
  results: number[],
): void {
  const values = new Float32Array(kernels.arena.buffer, kernels.arena.byteOffset + at, rows * columns);
  for (let top = -firstRow; top < rows; top += blockRows) {
    const row = Math.max(top, 0);
    const height = Math.min(top + blockRows, rows) - row;
    for (let left = -firstColumn; left < columns; left += blockColumns) {
      const column = Math.max(left, 0);
      const width = Math.min(left + blockColumns, columns) - column;
      const first = row * columns + column;
      results.push(
        isGreatest
          ? kernels.greatestMagnitude(at + 4 * first, height, width, columns)
          : sumOfSquares(values, first, height, width, columns),
      );
    }
  }
}
