import type { Slot } from "../engine/plan.ts";
import { type ReadOptions, stream } from "../engine/read.ts";
import { isComplex, isFloat, itemSize } from "../tensor/dtype.ts";
import { elementReader } from "../tensor/elements.ts";
import { cast } from "../tensor/tensor.ts";

/** `min`, `max`, `mean` and `std` are over the finite values; complex ones count by their magnitude. */
export interface Statistics {
  readonly count: number;
  readonly min: number;
  readonly max: number;
  readonly mean: number;
  /** The sample standard deviation, as torch's `std` is. */
  readonly std: number;
  readonly zeros: number;
  readonly nan: number;
  readonly infinite: number;
}

/** Streams the tensor once, in fixed memory. */
export async function statistics({ name, tensor }: Slot, options: ReadOptions): Promise<Statistics> {
  const wide = isFloat(tensor.dtype) && itemSize(tensor.dtype) < 4 ? cast(tensor, "float32") : tensor;
  const { dtype } = wide;
  let [count, finite, mean, squares, zeros, nan] = [0, 0, 0, 0, 0, 0];
  let [min, max] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
  const add = (value: number): void => {
    count++;
    if (!Number.isFinite(value)) {
      if (Number.isNaN(value)) nan++;
      return;
    }
    // Welford's update, which stays accurate when the mean dwarfs the spread.
    const change = value - mean;
    mean += change / ++finite;
    squares += change * (value - mean);
    if (value < min) min = value;
    if (value > max) max = value;
    if (value === 0) zeros++;
  };
  const update = (bytes: Uint8Array): void => {
    const at = elementReader(dtype, bytes);
    for (let index = 0; index < bytes.length / itemSize(dtype); index++) {
      const element = at(index);
      if (!Array.isArray(element)) add(Number(element));
      else if (isComplex(dtype)) add(Math.hypot(...element));
      else element.forEach(add);
    }
  };
  await stream([{ name, tensor: wide }], () => ({ update }), options);
  const range = finite > 0 ? { min, max, mean } : { min: Number.NaN, max: Number.NaN, mean: Number.NaN };
  const std = finite > 1 ? Math.sqrt(squares / (finite - 1)) : Number.NaN;
  return { count, ...range, std, zeros, nan, infinite: count - finite - nan };
}
