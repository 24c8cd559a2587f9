// Floats as bit patterns, never as numbers: JavaScript does not keep the bits of a NaN.
// Torch's NaN bits differ between its vector loop and the last few elements. These are those of the vector loop on x86.

const SIGN = 0x80000000 | 0;
const INFINITY = 0x7f800000;
const QUIET = 0x00400000;
/** What torch reads a NaN as, in the 8-bit formats that have only one. */
const ONLY_NAN = 0x7f800001;

const number = new Float32Array(1);
const pattern = new Int32Array(number.buffer);

/** The float32 nearest to `value`, which must not be NaN. */
function float32Bits(value: number): number {
  number[0] = value;
  return pattern[0];
}

function float32Value(bits: number): number {
  pattern[0] = bits;
  return number[0];
}

export function isNan32(bits: number): boolean {
  return (bits & ~SIGN) > INFINITY;
}

export function toBfloat16(bits: number): number {
  return isNan32(bits) ? 0xffff : (bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16;
}

export function toFloat16(bits: number): number {
  const sign = (bits >>> 16) & 0x8000;
  const magnitude = bits & ~SIGN;
  if (magnitude > INFINITY) return sign | 0x7e00 | ((magnitude >>> 13) & 0x3ff);
  if (magnitude >= (127 + 16) << 23) return sign | 0x7c00;
  // The last bit of 0.5 is worth the smallest subnormal, so the addition does the rounding.
  if (magnitude < (127 - 14) << 23) return sign | (float32Bits(float32Value(magnitude) + 0.5) & 0x7ff);
  return sign | ((magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >>> 13) & 1)) >>> 13);
}

/** To float8_e4m3fn, which has no infinity: what is too large becomes NaN. */
export function toFloat8(bits: number): number {
  const sign = (bits >>> 24) & 0x80;
  const magnitude = bits & ~SIGN;
  if (magnitude >= float32Bits(480)) return sign | 0x7f;
  if (magnitude < (127 - 6) << 23) return sign | (float32Bits(float32Value(magnitude) + 2 ** 14) & 0xf);
  return sign | ((magnitude - ((127 - 7) << 23) + 0x7ffff + ((magnitude >>> 20) & 1)) >>> 20);
}

export function fromBfloat16(bits: number): number {
  return bits << 16;
}

export function fromFloat16(bits: number): number {
  const sign = (bits << 16) & SIGN;
  const magnitude = bits & 0x7fff;
  if (magnitude >= 0x7c00) return sign | INFINITY | (magnitude << 13) | (magnitude > 0x7c00 ? QUIET : 0);
  if (magnitude < 0x400) return sign | float32Bits(magnitude * 2 ** -24);
  return sign | ((magnitude << 13) + ((127 - 15) << 23));
}

function fromFinite8(bits: number, fractionBits: number, bias: number): number {
  const exponent = (bits & 0x7f) >>> fractionBits;
  const significand = (bits & ((1 << fractionBits) - 1)) | (exponent > 0 ? 1 << fractionBits : 0);
  return ((bits << 24) & SIGN) | float32Bits(significand * 2 ** (Math.max(exponent, 1) - bias - fractionBits));
}

/** For each 8-bit float, the float32 with the same value. */
export const FROM_FLOAT8: Record<string, (bits: number) => number> = {
  float8_e4m3fn: (bits) => ((bits & 0x7f) === 0x7f ? (bits << 24) | 0x7ff00000 : fromFinite8(bits, 3, 7)),
  float8_e4m3fnuz: (bits) => (bits === 0x80 ? ONLY_NAN : fromFinite8(bits, 3, 8)),
  float8_e5m2: (bits) => fromFloat16(bits << 8),
  float8_e5m2fnuz: (bits) => (bits === 0x80 ? ONLY_NAN : fromFinite8(bits, 2, 16)),
  float8_e8m0fnu: (bits) => (bits === 0xff ? ONLY_NAN : float32Bits(2 ** (bits - 127))),
};

/** Reads a float64 and rounds it to float32. */
export function readFloat64(view: DataView, at: number): number {
  const value = view.getFloat64(at, true);
  if (!Number.isNaN(value)) return float32Bits(value);
  const high = view.getInt32(at + 4, true);
  return (high & SIGN) | INFINITY | QUIET | ((high & 0xfffff) << 3) | (view.getInt32(at, true) >>> 29);
}

/** Writes a float32 as a float64. */
export function writeFloat64(view: DataView, at: number, bits: number): void {
  if (isNan32(bits)) {
    view.setInt32(at, bits << 29, true);
    view.setInt32(at + 4, (bits & SIGN) | 0x7ff80000 | ((bits >>> 3) & 0xfffff), true);
  } else {
    view.setFloat64(at, float32Value(bits), true);
  }
}
