import type { DType } from "../../tensor/dtype.ts";

/** complex32 and complex128 have no code. */
export const CODES: ReadonlyMap<DType, string> = new Map([
  ["bool", "BOOL"],
  ["uint8", "U8"],
  ["int8", "I8"],
  ["uint16", "U16"],
  ["int16", "I16"],
  ["uint32", "U32"],
  ["int32", "I32"],
  ["uint64", "U64"],
  ["int64", "I64"],
  ["float16", "F16"],
  ["bfloat16", "BF16"],
  ["float32", "F32"],
  ["float64", "F64"],
  ["complex64", "C64"],
  ["float8_e4m3fn", "F8_E4M3"],
  ["float8_e4m3fnuz", "F8_E4M3FNUZ"],
  ["float8_e5m2", "F8_E5M2"],
  ["float8_e5m2fnuz", "F8_E5M2FNUZ"],
  ["float8_e8m0fnu", "F8_E8M0"],
  ["float4_e2m1fn_x2", "F4"],
]);

export const DTYPES_BY_CODE: ReadonlyMap<string, DType> = new Map(Array.from(CODES, ([dtype, code]) => [code, dtype]));

/** safetensors counts 4-bit values along the last axis, where torch counts pairs of them. */
export const PAIRED: DType = "float4_e2m1fn_x2";

export const METADATA_KEY = "__metadata__";
