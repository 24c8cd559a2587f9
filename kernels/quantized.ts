// To float8 and from MXFP4. src/engine/kernels/arithmetic.ts and float-bits.ts are the reference.

import { CAST_INPUT, CAST_OUTPUT } from "./layout";

/** Magnitudes are compared as integers, so that a NaN wins. */
export function greatestMagnitude(at: usize, rows: usize, columns: usize, rowStride: usize): f32 {
  const mask = i32x4.splat(0x7fffffff);
  let low = i32x4.splat(0);
  let high = low;
  for (; rows > 0; rows--, at += 4 * rowStride) {
    const end = at + 4 * columns;
    let next = at;
    for (; next + 32 <= end; next += 32) {
      low = i32x4.max_s(low, v128.and(v128.load(next), mask));
      high = i32x4.max_s(high, v128.and(v128.load(next, 16), mask));
    }
    for (; next < end; next += 4) low = i32x4.max_s(low, v128.and(v128.load32_splat(next), mask));
  }
  low = i32x4.max_s(low, high);
  low = i32x4.max_s(low, i32x4.shuffle(low, low, 2, 3, 0, 1));
  return reinterpret<f32>(max(i32x4.extract_lane(low, 0), i32x4.extract_lane(low, 1)));
}

/** The float8_e4m3fn without its sign. 480 stands where its NaN is, and so takes all that is too large. */
// @inline
function float8Magnitude(floats: v128): v128 {
  const magnitude = i32x4.min_s(v128.and(floats, i32x4.splat(0x7fffffff)), f32x4.splat(480));
  const exponent = i32x4.max_s(v128.and(magnitude, i32x4.splat(0x7f800000)), i32x4.splat((127 - 6) << 23));
  // Adding a power of two that is 2^20 times as large rounds off the 20 bits that do not fit.
  const power = i32x4.add(exponent, i32x4.splat(20 << 23));
  const significand = i32x4.sub(f32x4.add(magnitude, power), power);
  return i32x4.add(significand, i32x4.shr_u(exponent, 20));
}

/** Casts a positive multiple of sixteen elements. */
function castSixteens(target: usize, source: usize, count: usize): void {
  const end = target + count;
  do {
    const a = v128.load(source);
    const b = v128.load(source, 16);
    const c = v128.load(source, 32);
    const d = v128.load(source, 48);
    const bias = i16x8.splat((127 - 6) << 3);
    const low = i16x8.sub(i16x8.narrow_i32x4_s(float8Magnitude(a), float8Magnitude(b)), bias);
    const high = i16x8.sub(i16x8.narrow_i32x4_s(float8Magnitude(c), float8Magnitude(d)), bias);
    const signs = i8x16.narrow_i16x8_s(i16x8.narrow_i32x4_s(a, b), i16x8.narrow_i32x4_s(c, d));
    v128.store(target, v128.or(i8x16.narrow_i16x8_s(low, high), v128.and(signs, i8x16.splat(-0x80))));
    source += 64;
    target += 16;
  } while (target < end);
}

/** From float32 to float8_e4m3fn. */
export function castToFloat8(target: usize, source: usize, count: usize): void {
  const bulk = count & ~15;
  if (bulk > 0) castSixteens(target, source, bulk);
  if (bulk === count) return;
  memory.copy(CAST_INPUT, source + 4 * bulk, 4 * (count - bulk));
  castSixteens(CAST_OUTPUT, CAST_INPUT, 16);
  memory.copy(target + bulk, CAST_OUTPUT, count - bulk);
}

/** Four signed bytes, from the lowest lanes, times `factor`. */
// @inline
function writeFour(at: usize, bytes: v128, factor: v128): void {
  // Shifted to the top of its lane, a byte keeps its sign bit, so that -0 stays apart from 0.
  const lanes = i32x4.shl(i32x4.extend_low_i16x8_u(i16x8.extend_low_i8x16_u(bytes)), 24);
  const sign = v128.and(lanes, f32x4.splat(-0.0));
  const magnitude = f32x4.mul(f32x4.convert_i32x4_s(v128.xor(lanes, sign)), i32x4.splat((127 - 25) << 23));
  v128.store(at, f32x4.mul(v128.or(magnitude, sign), factor));
}

export function decodeMxfp4(target: usize, codes: usize, exponents: usize, blocks: usize): void {
  // Twice each value, as a sign and a magnitude.
  const doubled = i8x16(0, 1, 2, 3, 4, 6, 8, 12, -128, -127, -126, -125, -124, -122, -120, -116);
  for (; blocks > 0; blocks--, codes += 16, exponents++, target += 128) {
    const factor = i32x4.splat(max(i32(load<u8>(exponents)) << 23, 1 << 22));
    const low = i8x16.swizzle(doubled, v128.and(v128.load(codes), i8x16.splat(15)));
    const high = i8x16.swizzle(doubled, i8x16.shr_u(v128.load(codes), 4));
    let first = i8x16.shuffle(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let second = i8x16.shuffle(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    for (let at = target; at < target + 64; at += 16) {
      writeFour(at, first, factor);
      writeFour(at + 64, second, factor);
      first = i32x4.shuffle(first, first, 1, 2, 3, 0);
      second = i32x4.shuffle(second, second, 1, 2, 3, 0);
    }
  }
}
