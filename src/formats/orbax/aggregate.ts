// Old releases keep small leaves in one msgpack file, with Flax's extension types for arrays.
// They are decoded here because the msgpack libraries take `1.0` for `1`, and cannot be held to our limits.
import { float, PyTuple, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { countObjects, MAX_PICKLE_BYTES, MAX_STATE_DEPTH, overLimit } from "../../limits.ts";
import { memoryBytes, readAll, wholeRange } from "../../storage/bytes.ts";
import { isShape, volume } from "../../tensor/box.ts";
import { isDType, itemSize } from "../../tensor/dtype.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { type Tensor, tensorOver } from "../../tensor/tensor.ts";
import { Cursor } from "./cursor.ts";

const EXTENSION = { array: 1, numpyScalar: 3, tuple: 4 };

export async function readAggregate(file: ByteSource): Promise<PyValue> {
  if (file.size > MAX_PICKLE_BYTES) throw overLimit(`it has over ${MAX_PICKLE_BYTES} bytes`, file.name);
  return readValue(new Cursor(await readAll(file), file.name), 0);
}

function readValue(cursor: Cursor, depth: number): PyValue {
  if (depth > MAX_STATE_DEPTH) throw overLimit(`it is nested over ${MAX_STATE_DEPTH} deep`, cursor.file);
  countObjects();
  const next = (): PyValue => readValue(cursor, depth + 1);
  const map = (count: number): PyValue => new Map(cursor.repeat(count, () => [next(), next()] as const));
  const tag = cursor.byte();
  // The tags of one family follow each other, and each doubles the width of the number after it.
  const number = (first: number, width = 1): bigint =>
    BigInt(`0x${cursor.take(width << (tag - first)).toString("hex")}`);
  const length = (first: number, width = 1): number => Number(number(first, width));

  if (tag < 0x80) return tag;
  if (tag < 0x90) return map(tag & 15);
  if (tag < 0xa0) return cursor.repeat(tag & 15, next);
  if (tag < 0xc0) return String(cursor.take(tag & 31));
  if (tag < 0xc4) return tag === 0xc0 ? null : tag === 0xc3;
  if (tag < 0xc7) return cursor.take(length(0xc4));
  if (tag < 0xca) return readExtension(cursor, length(0xc7), depth);
  if (tag < 0xcc) return float(tag === 0xca ? cursor.take(4).readFloatBE() : cursor.take(8).readDoubleBE());
  if (tag < 0xd0) return integer(number(0xcc));
  if (tag < 0xd4) return integer(BigInt.asIntN(8 << (tag - 0xd0), number(0xd0)));
  if (tag < 0xd9) return readExtension(cursor, 1 << (tag - 0xd4), depth);
  if (tag < 0xdc) return String(cursor.take(length(0xd9)));
  if (tag < 0xde) return cursor.repeat(length(0xdc, 2), next);
  return tag < 0xe0 ? map(length(0xde, 2)) : tag - 0x100;
}

export function integer(value: bigint): number | bigint {
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

function readExtension(cursor: Cursor, length: number, depth: number): PyTuple | Tensor {
  const [type, { file }] = [cursor.byte(), cursor];
  if (!Object.values(EXTENSION).includes(type))
    throw new RestitchError("unsupported", `msgpack extension ${type} is not read`, { file });
  const items = readValue(new Cursor(cursor.take(length), file), depth + 1);
  if (Array.isArray(items) && type === EXTENSION.tuple) return new PyTuple(items);
  const [shape, dtype, data] = Array.isArray(items) ? items : [];
  if (typeof dtype === "string" && !isDType(dtype))
    throw new RestitchError("unsupported", `the dtype ${JSON.stringify(dtype.slice(0, 40))} is not read`, { file });
  if (!isShape(shape) || !isDType(dtype) || !Buffer.isBuffer(data) || data.length !== volume(shape) * itemSize(dtype))
    throw cursor.damaged("an array in it does not have the bytes of its shape and dtype");
  return tensorOver({ kind: "stored", dtype, ...wholeRange(memoryBytes(data, file)) }, shape);
}
