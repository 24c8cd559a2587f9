import { RestitchError } from "../../errors.ts";
import { type DType, type ElementConversion, isComplex, isFloat, itemSize } from "../../tensor/dtype.ts";
import { castElements } from "./cast.ts";

/** `Kernels.convert` in plain JavaScript. */
export function convertElements(
  view: DataView,
  conversion: ElementConversion,
  from: DType,
  to: DType,
  target: number,
  source: number,
  count: number,
): number | undefined {
  if (conversion === "cast" && from !== to) return castElements(view, from, to, target, source, count);
  const size = itemSize(from);
  const component = isComplex(from) ? size / 2 : size;
  const bytes = new Uint8Array(view.buffer, view.byteOffset + target, count * size);
  bytes.set(new Uint8Array(view.buffer, view.byteOffset + source, count * size));
  if (conversion === "swap-bytes") swapBytes(bytes, component);
  else if (conversion === "conjugate" && isComplex(from)) flipSigns(bytes, size);
  else if (conversion === "negate") negate(bytes, from, component);
  return undefined;
}

function swapBytes(bytes: Uint8Array, size: number): void {
  const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  if (size === 2) buffer.swap16();
  else if (size === 4) buffer.swap32();
  else if (size === 8) buffer.swap64();
}

function negate(bytes: Uint8Array, dtype: DType, size: number): void {
  if (isFloat(dtype) || isComplex(dtype)) flipSigns(bytes, size);
  else if (dtype.includes("int")) negateIntegers(bytes, size);
  else throw new RestitchError("unsupported", `${dtype} values cannot be negated`);
}

/** Flips the last bit of every `size` bytes: the sign of a float, or of a complex number's imaginary part. */
function flipSigns(bytes: Uint8Array, size: number): void {
  for (let at = size - 1; at < bytes.length; at += size) bytes[at] ^= 0x80;
}

function negateIntegers(bytes: Uint8Array, size: number): void {
  for (let start = 0; start < bytes.length; start += size) {
    let borrow = 0;
    for (let at = start; at < start + size; at++) {
      const difference = borrow - bytes[at];
      bytes[at] = difference;
      borrow = difference >> 8;
    }
  }
}
