import type { Kernels } from "./interface.ts";

export const NORM_RESULTS = 5;

/**
 * Of `count` float32 values: the sum of squares, the greatest magnitude, the squared distance from the values at
 * `before`, and how many are NaN and infinite. Those count towards nothing else.
 */
export function measureNorms(kernels: Kernels, at: number, before: number, count: number): number[] {
  const squares = kernels.squaredDistance(at, at, count, 0);
  const distance = before === at ? 0 : kernels.squaredDistance(at, before, count, 1);
  if (Number.isFinite(squares + distance))
    return [squares, kernels.greatestMagnitude(at, 1, count, count), distance, 0, 0];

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
