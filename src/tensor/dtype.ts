/** An element type, under PyTorch's name for it. */
export type DType = keyof typeof ITEM_SIZES;

/** The floating types that weights are trained in, and that a cast can produce. */
export type FloatDType = "float16" | "bfloat16" | "float32" | "float64";

const ITEM_SIZES = {
  bool: 1,
  uint8: 1,
  int8: 1,
  uint16: 2,
  int16: 2,
  uint32: 4,
  int32: 4,
  uint64: 8,
  int64: 8,
  float16: 2,
  bfloat16: 2,
  float32: 4,
  float64: 8,
  complex32: 4,
  complex64: 8,
  complex128: 16,
  float8_e4m3fn: 1,
  float8_e4m3fnuz: 1,
  float8_e5m2: 1,
  float8_e5m2fnuz: 1,
  float8_e8m0fnu: 1,
  float4_e2m1fn_x2: 1,
};

export const DTYPES = Object.keys(ITEM_SIZES) as readonly DType[];
export const FLOAT_DTYPES: readonly FloatDType[] = ["float16", "bfloat16", "float32", "float64"];

export function isDType(name: unknown): name is DType {
  return typeof name === "string" && Object.hasOwn(ITEM_SIZES, name);
}

export function itemSize(dtype: DType): number {
  return ITEM_SIZES[dtype];
}

export function isFloat(dtype: string): dtype is FloatDType {
  return FLOAT_DTYPES.includes(dtype as FloatDType);
}

/** The 8- and 4-bit floats, whose values usually mean something only together with a scale. */
export function isNarrowFloat(dtype: DType): boolean {
  return dtype.startsWith("float8") || dtype.startsWith("float4");
}

export function isComplex(dtype: DType): boolean {
  return dtype.startsWith("complex");
}

/** A change made to each element on its own, so that it commutes with every structural transform. */
export type ElementConversion = "cast" | "swap-bytes" | "negate" | "conjugate";
