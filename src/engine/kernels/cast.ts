import { RestitchError } from "../../errors.ts";
import { type DType, type FloatDType, isFloat, itemSize } from "../../tensor/dtype.ts";
import { elementReader } from "../../tensor/elements.ts";
import {
  FROM_FLOAT8,
  fromBfloat16,
  fromFloat16,
  isNan32,
  readFloat64,
  toBfloat16,
  toFloat8,
  toFloat16,
  writeFloat64,
} from "./float-bits.ts";

/** Reads `count` elements into `block`, as the bits of float32 values. */
type Reader = (view: DataView, at: number, count: number) => void;
/** Writes the first `count` values of `block`. Returns false if what it wrote is sure to be finite. */
type Writer = (view: DataView, at: number, count: number) => boolean;

/** Every dtype that can be cast to reaches this far. */
const FLOAT16_MAX = 65504;

/** Every cast goes through float32, as in torch, which therefore rounds twice from float64 to 16 bits. */
const block = new Int32Array(1024);

const readers: Partial<Record<DType, Reader>> = {
  float16(view, at, count): void {
    for (let i = 0; i < count; i++) block[i] = fromFloat16(view.getUint16(at + 2 * i, true));
  },
  bfloat16(view, at, count): void {
    for (let i = 0; i < count; i++) block[i] = fromBfloat16(view.getUint16(at + 2 * i, true));
  },
  float32(view, at, count): void {
    for (let i = 0; i < count; i++) block[i] = view.getInt32(at + 4 * i, true);
  },
  float64(view, at, count): void {
    for (let i = 0; i < count; i++) block[i] = readFloat64(view, at + 8 * i);
  },
};

const WRITERS: Record<FloatDType, Writer> = {
  float16(view, at, count): boolean {
    let hasNonFinite = false;
    for (let i = 0; i < count; i++) {
      const bits = toFloat16(block[i]);
      view.setUint16(at + 2 * i, bits, true);
      if ((bits & 0x7c00) === 0x7c00) hasNonFinite = true;
    }
    return hasNonFinite;
  },
  bfloat16(view, at, count): boolean {
    let hasNonFinite = false;
    for (let i = 0; i < count; i++) {
      const bits = toBfloat16(block[i]);
      view.setUint16(at + 2 * i, bits, true);
      if ((bits & 0x7f80) === 0x7f80) hasNonFinite = true;
    }
    return hasNonFinite;
  },
  float32(view, at, count): boolean {
    let hasNonFinite = false;
    for (let i = 0; i < count; i++) {
      view.setInt32(at + 4 * i, block[i], true);
      if ((block[i] & 0x7f800000) === 0x7f800000) hasNonFinite = true;
    }
    return hasNonFinite;
  },
  float64(view, at, count): boolean {
    for (let i = 0; i < count; i++) writeFloat64(view, at + 8 * i, block[i]);
    return false;
  },
};

/** Torch has a different bfloat16 NaN for those that come from a narrow type. None of their values overflows. */
function writeBfloat16FromNarrow(view: DataView, at: number, count: number): boolean {
  for (let i = 0; i < count; i++) view.setUint16(at + 2 * i, isNan32(block[i]) ? 0x7fc0 : toBfloat16(block[i]), true);
  return false;
}

function float8Reader(dtype: DType): Reader {
  const table = Int32Array.from({ length: 256 }, (_, bits) => FROM_FLOAT8[dtype](bits));
  return (view, at, count) => {
    for (let i = 0; i < count; i++) block[i] = table[view.getUint8(at + i)];
  };
}

/** Whether the kernels can cast `from` to `to`. */
export function canCast(from: DType, to: DType): boolean {
  return from === to || (isFloat(to) && (isFloat(from) || from in FROM_FLOAT8));
}

/** The one narrowing to 8 bits. It is for values that were scaled into range, so `canCast` does not offer it. */
export function isQuantizing(from: DType, to: DType): boolean {
  return from === "float32" && to === "float8_e4m3fn";
}

/** Casts between two different dtypes. Returns the first finite value that became infinite, if any did. */
export function castElements(
  view: DataView,
  from: DType,
  to: DType,
  target: number,
  source: number,
  count: number,
): number | undefined {
  if (isQuantizing(from, to)) {
    for (let i = 0; i < count; i++) view.setUint8(target + i, toFloat8(view.getInt32(source + 4 * i, true)));
    return undefined;
  }
  if (!isFloat(to) || !canCast(from, to)) throw new RestitchError("unsupported", `${from} cannot be cast to ${to}`);
  readers[from] ??= float8Reader(from);
  const read = readers[from];
  const write = to === "bfloat16" && itemSize(from) < 4 ? writeBfloat16FromNarrow : WRITERS[to];
  let mayOverflow = false;
  for (let done = 0; done < count; done += block.length) {
    const some = Math.min(block.length, count - done);
    read(view, source + done * itemSize(from), some);
    if (write(view, target + done * itemSize(to), some)) mayOverflow = true;
  }
  return mayOverflow ? firstOverflow(view, from, to, target, source, count) : undefined;
}

/** After a cast that may have overflowed: the first finite value that became infinite. */
export function firstOverflow(
  view: DataView,
  from: DType,
  to: DType,
  target: number,
  source: number,
  count: number,
): number | undefined {
  const valuesAt = (dtype: DType, at: number): ReturnType<typeof elementReader> =>
    elementReader(dtype, new Uint8Array(view.buffer, view.byteOffset + at, count * itemSize(dtype)));
  const [before, after] = [valuesAt(from, source), valuesAt(to, target)];
  for (let index = 0; index < count; index++) {
    const value = before(index) as number;
    if (Math.abs(value) > FLOAT16_MAX && Number.isFinite(value) && !Number.isFinite(after(index))) return value;
  }
  return undefined;
}
