import type { Kernels } from "./interface.ts";

export const NORM_RESULTS = 5;

/**
 * Of `count` float32 values: the sum of squares, the greatest magnitude, the squared distance from the values at
 * `before`, and how many are NaN and infinite. Those count towards nothing else.
 */
export function measureNorms(kernels: Kernels, at: number, before: number, count: number): number[] {
  const greatest = kernels.greatestMagnitude(at, 1, count, count);
  // A power of two brings the values near 1 without rounding, so that squares neither overflow nor vanish.
  const scale = 2 ** -Math.max(-100, Math.min(Math.floor(Math.log2(greatest || 1)), 100));
  const squares = kernels.sumOfSquares(at, at, count, scale, 0) / scale ** 2;
  const distance = before === at ? 0 : kernels.sumOfSquares(at, before, count, scale, -scale) / scale ** 2;
  if (Number.isFinite(squares + distance)) return [squares, greatest, distance, 0, 0];

  const { buffer, byteOffset } = kernels.arena;
  const [values, earlier] = [at, before].map((place) => new Float32Array(buffer, byteOffset + place, count));
  const found = [0, 0, 0, 0, 0];
  for (let index = 0; index < count; index++) {
    const value = values[index];
    if (Number.isFinite(value)) {
      found[0] += value * value;
      found[1] = Math.max(found[1], Math.abs(value));
      if (Number.isFinite(earlier[index])) found[2] += (value - earlier[index]) ** 2;
    } else found[Number.isNaN(value) ? 3 : 4]++;
  }
  return found;
}
