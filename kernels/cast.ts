// Casts, eight elements at a time and always through float32. src/engine/kernels/float-bits.ts is the reference.

import { CAST_INPUT, CAST_OUTPUT, LOOKUP_TABLE } from "./layout";

// Stand-ins that let generic code tell the 16-bit floats apart at compile time.
type Float16 = u16;
type Bfloat16 = i16;

/** Set when a cast that can overflow writes an infinity or a NaN. */
let mayOverflow = false;

// @inline
function fromFloat16(bits: v128): v128 {
  const magnitude = v128.and(bits, i32x4.splat(0x7fff));
  const normal = i32x4.add(i32x4.shl(magnitude, 13), i32x4.splat((127 - 15) << 23));
  const subnormal = f32x4.mul(f32x4.convert_i32x4_s(magnitude), i32x4.splat((127 - 24) << 23));
  const finite = v128.bitselect(normal, subnormal, i32x4.gt_s(magnitude, i32x4.splat(0x3ff)));
  const infinite = v128.and(i32x4.gt_s(magnitude, i32x4.splat(0x7bff)), i32x4.splat(0x7f800000));
  const quiet = v128.and(i32x4.gt_s(magnitude, i32x4.splat(0x7c00)), i32x4.splat(0x00400000));
  return v128.or(v128.or(finite, i32x4.shl(v128.xor(bits, magnitude), 16)), v128.or(infinite, quiet));
}

/** The float16 without its sign. A NaN comes out as infinity. */
// @inline
function float16Magnitude(floats: v128): v128 {
  const magnitude = i32x4.min_s(v128.and(floats, i32x4.splat(0x7fffffff)), i32x4.splat((127 + 16) << 23));
  const exponent = i32x4.max_s(v128.and(magnitude, i32x4.splat(0x7f800000)), i32x4.splat((127 - 14) << 23));
  // Adding a power of two that is 2^13 times as large rounds off the 13 bits that do not fit.
  const power = i32x4.add(exponent, i32x4.splat(13 << 23));
  const significand = i32x4.sub(f32x4.add(magnitude, power), power);
  return i32x4.add(significand, i32x4.shr_u(i32x4.sub(exponent, i32x4.splat((127 - 14) << 23)), 13));
}

// @inline
function float16Payload(floats: v128): v128 {
  const payload = v128.or(i32x4.shr_u(i32x4.shl(floats, 9), 22), i32x4.splat(0x200));
  return v128.and(payload, f32x4.ne(floats, floats));
}

// @inline
function toFloat16(low: v128, high: v128): v128 {
  const signs = v128.and(i16x8.narrow_i32x4_s(low, high), i16x8.splat(-0x8000));
  const magnitudes = i16x8.narrow_i32x4_u(float16Magnitude(low), float16Magnitude(high));
  const halves = v128.or(signs, magnitudes);
  if (!v128.any_true(i16x8.eq(magnitudes, i16x8.splat(0x7c00)))) return halves;
  mayOverflow = true;
  return v128.or(halves, i16x8.narrow_i32x4_u(float16Payload(low), float16Payload(high)));
}

// @inline
function toBfloat16<From>(floats: v128): v128 {
  const odd = v128.and(i32x4.shr_u(floats, 16), i32x4.splat(1));
  const rounded = i32x4.add(i32x4.add(floats, i32x4.splat(0x7fff)), odd);
  const nan = f32x4.ne(floats, floats);
  if (sizeof<From>() === 2) return v128.bitselect(i32x4.splat(0x7fc0), i32x4.shr_u(rounded, 16), nan);
  return i32x4.shr_u(v128.or(rounded, nan), 16);
}

// @inline
function readFour<From>(at: usize): v128 {
  if (sizeof<From>() === 4) return v128.load(at);
  if (sizeof<From>() === 2) {
    const bits = v128.load16x4_u(at);
    return isSigned<From>() ? i32x4.shl(bits, 16) : fromFloat16(bits);
  }
  return i64x2.shuffle(f32x4.demote_f64x2_zero(v128.load(at)), f32x4.demote_f64x2_zero(v128.load(at, 16)), 0, 2);
}

// @inline
function writeFourDoubles(at: usize, floats: v128): void {
  v128.store(at, f64x2.promote_low_f32x4(floats));
  v128.store(at, f64x2.promote_low_f32x4(i64x2.shuffle(floats, floats, 1, 1)), 16);
}

/** For bfloat16 and float32 it keeps in `greatest` the largest magnitudes written, with the sign shifted out. */
// @inline
function writeEight<From, To>(at: usize, low: v128, high: v128, greatest: v128): v128 {
  if (sizeof<To>() === 8) {
    writeFourDoubles(at, low);
    writeFourDoubles(at + 32, high);
  } else if (sizeof<To>() === 4) {
    v128.store(at, low);
    v128.store(at, high, 16);
    if (sizeof<From>() === 8) return i32x4.max_u(greatest, i32x4.max_u(i32x4.shl(low, 1), i32x4.shl(high, 1)));
  } else if (isSigned<To>()) {
    const halves = i16x8.narrow_i32x4_u(toBfloat16<From>(low), toBfloat16<From>(high));
    v128.store(at, halves);
    return i16x8.max_u(greatest, i16x8.add(halves, halves));
  } else {
    v128.store(at, toFloat16(low, high));
  }
  return greatest;
}

/** Casts a positive multiple of eight elements. */
function castEights<From, To>(target: usize, source: usize, count: usize): void {
  const end = source + count * sizeof<From>();
  let greatest = i32x4.splat(0);
  do {
    const low = readFour<From>(source);
    greatest = writeEight<From, To>(target, low, readFour<From>(source + 4 * sizeof<From>()), greatest);
    source += 8 * sizeof<From>();
    target += 8 * sizeof<To>();
  } while (source < end);
  const exponents = sizeof<To>() === 2 ? i16x8.shr_u(greatest, 8) : i32x4.shr_u(greatest, 24);
  if (v128.any_true(i16x8.eq(exponents, i16x8.splat(0xff)))) mayOverflow = true;
}

function castAll<From, To>(target: usize, source: usize, count: usize): void {
  const bulk = count & ~7;
  if (bulk > 0) castEights<From, To>(target, source, bulk);
  if (bulk === count) return;
  memory.copy(CAST_INPUT, source + bulk * sizeof<From>(), (count - bulk) * sizeof<From>());
  castEights<From, To>(CAST_OUTPUT, CAST_INPUT, 8);
  memory.copy(target + bulk * sizeof<To>(), CAST_OUTPUT, (count - bulk) * sizeof<To>());
}

function castFrom<From>(to: i32, target: usize, source: usize, count: usize): void {
  if (to === 0) castAll<From, Float16>(target, source, count);
  else if (to === 1) castAll<From, Bfloat16>(target, source, count);
  else if (to === 2) castAll<From, f32>(target, source, count);
  else castAll<From, f64>(target, source, count);
}

/**
 * `from` and `to` differ, and count through float16, bfloat16, float32 and float64. Returns false if no value can
 * have overflowed.
 */
export function cast(from: i32, to: i32, target: usize, source: usize, count: usize): bool {
  mayOverflow = false;
  if (from === 0) castFrom<Float16>(to, target, source, count);
  else if (from === 1) castFrom<Bfloat16>(to, target, source, count);
  else if (from === 2) castFrom<f32>(to, target, source, count);
  else castFrom<f64>(to, target, source, count);
  return mayOverflow;
}

function lookUpAll<Entry>(target: usize, source: usize, count: usize): void {
  for (const end = source + count; source < end; source++, target += sizeof<Entry>()) {
    store<Entry>(target, load<Entry>(usize(load<u8>(source)) * sizeof<Entry>(), LOOKUP_TABLE));
  }
}

/** Replaces each byte with its entry, of `size` bytes, in the lookup table. */
export function lookUp(size: usize, target: usize, source: usize, count: usize): void {
  if (size === 2) lookUpAll<u16>(target, source, count);
  else if (size === 4) lookUpAll<u32>(target, source, count);
  else lookUpAll<u64>(target, source, count);
}
