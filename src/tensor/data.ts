import { RestitchError } from "../errors.ts";
import type { Shape } from "./box.ts";
import type { DType } from "./dtype.ts";

/** The kinds of array that hold tensor data. */
export type TypedArray =
  | Uint8Array
  | Int8Array
  | Uint16Array
  | Int16Array
  | Uint32Array
  | Int32Array
  | BigUint64Array
  | BigInt64Array
  | Float32Array
  | Float64Array;

/** A tensor in memory. */
export interface TensorData {
  readonly dtype: DType;
  readonly shape: readonly number[];
  /**
   * The elements, in row-major order. Floats that JavaScript lacks are held as their bits, in a `Uint16Array` or a
   * `Uint8Array`. A complex element takes two places.
   */
  readonly data: TypedArray;
}

const ARRAY_TYPES: Partial<Record<DType, new (buffer: ArrayBufferLike) => TypedArray>> = {
  int8: Int8Array,
  uint16: Uint16Array,
  int16: Int16Array,
  uint32: Uint32Array,
  int32: Int32Array,
  uint64: BigUint64Array,
  int64: BigInt64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  complex32: Uint16Array,
  complex64: Float32Array,
  complex128: Float64Array,
};

export function tensorData(dtype: DType, shape: Shape, buffer: ArrayBufferLike): TensorData {
  try {
    return { dtype, shape: [...shape], data: new (ARRAY_TYPES[dtype] ?? Uint8Array)(buffer as ArrayBuffer) };
  } catch (cause) {
    const reason = `${buffer.byteLength} bytes of ${dtype} do not fit in one array on this version of Node`;
    throw new RestitchError("unsupported", reason, { hint: "Read it in slices", cause });
  }
}
