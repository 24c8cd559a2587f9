import { RestitchError } from "../../errors.ts";
import { type DType, type FloatDType, isFloat, itemSize } from "../../tensor/dtype.ts";
import {
  FROM_FLOAT8,
  fromBfloat16,
  fromFloat16,
  isNan32,
  readFloat64,
  toBfloat16,
  toFloat16,
  writeFloat64,
} from "./float-bits.ts";

/** Reads `count` elements into `block`, as the bits of float32 values. */
type Reader = (view: DataView, at: number, count: number) => void;
/** Writes the first `count` values of `block`. */
type Writer = Reader;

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
  float16(view, at, count): void {
    for (let i = 0; i < count; i++) view.setUint16(at + 2 * i, toFloat16(block[i]), true);
  },
  bfloat16(view, at, count): void {
    for (let i = 0; i < count; i++) view.setUint16(at + 2 * i, toBfloat16(block[i]), true);
  },
  float32(view, at, count): void {
    for (let i = 0; i < count; i++) view.setInt32(at + 4 * i, block[i], true);
  },
  float64(view, at, count): void {
    for (let i = 0; i < count; i++) writeFloat64(view, at + 8 * i, block[i]);
  },
};

/** Torch has a different bfloat16 NaN for those that come from a narrow type. */
function writeBfloat16FromNarrow(view: DataView, at: number, count: number): void {
  for (let i = 0; i < count; i++) view.setUint16(at + 2 * i, isNan32(block[i]) ? 0x7fc0 : toBfloat16(block[i]), true);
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

/** Casts between two different dtypes. */
export function castElements(
  view: DataView,
  from: DType,
  to: DType,
  target: number,
  source: number,
  count: number,
): void {
  if (!isFloat(to) || !canCast(from, to)) throw new RestitchError("unsupported", `${from} cannot be cast to ${to}`);
  readers[from] ??= float8Reader(from);
  const read = readers[from];
  const write = to === "bfloat16" && itemSize(from) < 4 ? writeBfloat16FromNarrow : WRITERS[to];
  for (let done = 0; done < count; done += block.length) {
    const some = Math.min(block.length, count - done);
    read(view, source + done * itemSize(from), some);
    write(view, target + done * itemSize(to), some);
  }
}
