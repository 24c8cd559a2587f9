// Single elements as JavaScript values, for showing them. Bulk conversion belongs to the kernels.
import { type DType, itemSize } from "./dtype.ts";

/** A complex element is its real and imaginary parts, and a `float4_e2m1fn_x2` one its two values. */
export type Element = boolean | number | bigint | [number, number];

function smallFloat(bits: number, exponentBits: number, mantissaBits: number, bias: number): number {
  const mantissa = bits & ((1 << mantissaBits) - 1);
  const exponent = (bits >> mantissaBits) & ((1 << exponentBits) - 1);
  const magnitude =
    (exponent === 0 ? 2 * mantissa : mantissa + 2 ** mantissaBits) * 2 ** (exponent - bias - mantissaBits);
  return bits >> (exponentBits + mantissaBits) ? -magnitude : magnitude;
}

function float16(bits: number): number {
  if ((bits & 0x7c00) !== 0x7c00) return smallFloat(bits, 5, 10, 15);
  return bits & 0x3ff ? Number.NaN : bits & 0x8000 ? Number.NEGATIVE_INFINITY : Number.POSITIVE_INFINITY;
}

const word = new DataView(new ArrayBuffer(4));

function bfloat16(bits: number): number {
  word.setUint32(0, bits << 16);
  return word.getFloat32(0);
}

const READERS: Record<DType, (view: DataView, at: number) => Element> = {
  bool: (view, at) => view.getUint8(at) !== 0,
  uint8: (view, at) => view.getUint8(at),
  int8: (view, at) => view.getInt8(at),
  uint16: (view, at) => view.getUint16(at, true),
  int16: (view, at) => view.getInt16(at, true),
  uint32: (view, at) => view.getUint32(at, true),
  int32: (view, at) => view.getInt32(at, true),
  uint64: (view, at) => narrowed(view.getBigUint64(at, true)),
  int64: (view, at) => narrowed(view.getBigInt64(at, true)),
  float16: (view, at) => float16(view.getUint16(at, true)),
  bfloat16: (view, at) => bfloat16(view.getUint16(at, true)),
  float32: (view, at) => view.getFloat32(at, true),
  float64: (view, at) => view.getFloat64(at, true),
  complex32: (view, at) => [float16(view.getUint16(at, true)), float16(view.getUint16(at + 2, true))],
  complex64: (view, at) => [view.getFloat32(at, true), view.getFloat32(at + 4, true)],
  complex128: (view, at) => [view.getFloat64(at, true), view.getFloat64(at + 8, true)],
  float8_e4m3fn: byte((bits) => ((bits & 0x7f) === 0x7f ? Number.NaN : smallFloat(bits, 4, 3, 7))),
  float8_e4m3fnuz: byte((bits) => (bits === 0x80 ? Number.NaN : smallFloat(bits, 4, 3, 8))),
  float8_e5m2: byte((bits) => float16(bits << 8)),
  float8_e5m2fnuz: byte((bits) => (bits === 0x80 ? Number.NaN : smallFloat(bits, 5, 2, 16))),
  float8_e8m0fnu: byte((bits) => (bits === 0xff ? Number.NaN : 2 ** (bits - 127))),
  float4_e2m1fn_x2: byte((bits) => [smallFloat(bits & 15, 2, 1, 1), smallFloat(bits >> 4, 2, 1, 1)]),
};

function byte(decode: (bits: number) => Element): (view: DataView, at: number) => Element {
  return (view, at) => decode(view.getUint8(at));
}

function narrowed(value: bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

/** Reads elements by index from little-endian bytes. A 64-bit integer is a bigint only beyond 2^53. */
export function elementReader(dtype: DType, bytes: Uint8Array): (index: number) => Element {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  const [read, size] = [READERS[dtype], itemSize(dtype)];
  return (index) => read(view, index * size);
}

export type Nested<T> = T | Nested<T>[];

/** Elements as nested arrays, as `tolist()` gives them. */
export function nestedElements<T>(
  shape: readonly number[],
  strides: readonly number[],
  at: (index: number) => T,
  start = 0,
): Nested<T> {
  if (shape.length === 0) return at(start);
  const [inner, innerStrides] = [shape.slice(1), strides.slice(1)];
  return Array.from({ length: shape[0] }, (_, index) =>
    nestedElements(inner, innerStrides, at, start + index * strides[0]),
  );
}
