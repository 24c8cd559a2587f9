import type { Progress } from "../engine/execute.ts";
import { canCast } from "../engine/kernels/index.ts";
import { type ReadOptions, readBuffer } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { assertChecksPass, checksOf, type ValueCheck } from "../state/checks.ts";
import { formatShape } from "../tensor/box.ts";
import { narrow, select } from "../tensor/compose.ts";
import { type TensorData, tensorData } from "../tensor/data.ts";
import type { DType, FloatDType } from "../tensor/dtype.ts";
import { cast, type Tensor } from "../tensor/tensor.ts";

/**
 * What to take of one axis, as in Python: an index, which removes the axis, or `[start, end]`, either of which may be
 * left out. Negative numbers count from the end.
 */
export type AxisRange = number | readonly [start?: number, end?: number];

/** Options of the calls that read tensor data. */
export interface ReadDataOptions {
  /** Stops the read. */
  signal?: AbortSignal;
  /** Called as bytes arrive. */
  onProgress?: (progress: Progress) => void;
}

/** A tensor in a checkpoint. Nothing is read until `read`, and then only the bytes it needs. */
export interface LazyTensor {
  /** Its name in the checkpoint. */
  readonly name: string;
  readonly dtype: DType;
  readonly shape: readonly number[];
  /** The size of what `read` gives. */
  readonly byteLength: number;
  /** A part of it: one range for each leading axis. */
  slice(...ranges: AxisRange[]): LazyTensor;
  /** The same values, rounded to another floating dtype as torch would: what is too large becomes infinity. */
  cast(dtype: FloatDType): LazyTensor;
  /** Reads the values into memory. */
  read(options?: ReadDataOptions): Promise<TensorData>;
}

export interface GuardedReading extends ReadOptions {
  /** The checkpoint's checks. Those that guard a tensor run before it is first read. */
  readonly checks?: readonly ValueCheck[];
}

export class TensorHandle implements LazyTensor {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: readonly number[];
  readonly byteLength: number;
  readonly #tensor: Tensor;
  readonly #reading: GuardedReading;

  constructor(name: string, tensor: Tensor, reading: GuardedReading) {
    this.name = name;
    this.dtype = tensor.dtype;
    this.shape = [...tensor.shape];
    this.byteLength = tensor.byteLength;
    this.#tensor = tensor;
    this.#reading = reading;
  }

  slice(...ranges: AxisRange[]): LazyTensor {
    return new TensorHandle(this.name, sliceAsPython(this.#tensor, ranges, this.name), this.#reading);
  }

  cast(dtype: FloatDType): LazyTensor {
    if (!canCast(this.dtype, dtype))
      throw new RestitchError("invalid", `${this.dtype} cannot be cast to ${dtype}`, { tensor: this.name });
    return new TensorHandle(this.name, cast(this.#tensor, dtype), this.#reading);
  }

  async read({ signal, onProgress }: ReadDataOptions = {}): Promise<TensorData> {
    await assertChecksPass(checksOf(this.#reading.checks, [this]), { ...this.#reading, signal });
    const reading = { ...this.#reading, signal, onProgress, allow: ["overflow"] as const };
    return tensorData(this.dtype, this.shape, await readBuffer(this.name, this.#tensor, reading));
  }
}

export function sliceAsPython(tensor: Tensor, ranges: readonly AxisRange[], name: string): Tensor {
  const invalid = (reason: string): RestitchError =>
    new RestitchError("invalid", `${reason} shape ${formatShape(tensor.shape)}`, { tensor: name });
  if (ranges.length > tensor.shape.length) throw invalid(`${ranges.length} ranges are too many for`);
  // From the last axis, so that removing one does not renumber those still to do.
  return ranges.reduceRight((result: Tensor, range, axis) => {
    const length = tensor.shape[axis];
    if (![range].flat().every((bound) => bound === undefined || Number.isInteger(bound)))
      throw invalid(`${range} is not a range of`);
    if (typeof range === "number") {
      if (range < -length || range >= length) throw invalid(`index ${range} is outside axis ${axis} of`);
      return select(result, axis, range < 0 ? range + length : range);
    }
    const clamp = (bound: number): number => Math.max(0, Math.min(length, bound < 0 ? bound + length : bound));
    const [start, end] = [clamp(range[0] ?? 0), clamp(range[1] ?? length)];
    return narrow(result, axis, start, Math.max(0, end - start));
  }, tensor);
}
