// A CRC is a polynomial over GF(2) with its bits reversed, and n more bytes after it multiply it by x^(8n).

const POLYNOMIAL = 0xedb88320;
const ONE = 0x80000000 | 0;
const X_TO_THE_8 = ONE >>> 8;
/** Base-256 digits in a length of up to 2^53. */
const PLACES = 7;

/** The product of two polynomials, modulo CRC-32's. */
function multiply(left: number, right: number): number {
  let product = 0;
  let term = right | 0;
  for (let bits = left | 0; bits !== 0; bits <<= 1) {
    product ^= term & (bits >> 31);
    term = (term >>> 1) ^ (POLYNOMIAL & -(term & 1));
  }
  return product;
}

/** Entry `256 * place + digit` shifts a CRC by `digit * 256 ** place` bytes. */
function shiftFactors(): Int32Array {
  const table = new Int32Array(256 * PLACES);
  let step = X_TO_THE_8;
  for (let place = 0; place < PLACES; place++) {
    let power = ONE;
    for (let digit = 0; digit < 256; digit++) {
      table[256 * place + digit] = power;
      power = multiply(step, power);
    }
    step = power;
  }
  return table;
}

let factors: Int32Array | undefined;

/** What a part with this CRC-32 adds, by XOR and in any order, to the CRC-32 of a whole with `bytes` more after it. */
export function shiftCrc(crc: number, bytes: number): number {
  factors ??= shiftFactors();
  let shifted = crc;
  for (let rest = bytes, row = 0; rest > 0; rest = Math.floor(rest / 256), row += 256) {
    const digit = rest & 255;
    if (digit !== 0) shifted = multiply(factors[row + digit], shifted);
  }
  return shifted >>> 0;
}

/** The CRC-32 of two ranges one after the other, from the CRC-32 of each. */
export function combineCrc(first: number, second: number, secondLength: number): number {
  return (shiftCrc(first, secondLength) ^ second) >>> 0;
}
