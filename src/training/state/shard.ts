// The tensors of a running job: unsharded ones, and this rank's parts of larger ones.
import { RestitchError } from "../../errors.ts";
import { type MemoryRange, memoryBytes } from "../../storage/bytes.ts";
import { type Box, fitsIn, formatBox, formatShape, isShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import { type TensorData, type TypedArray, tensorData } from "../../tensor/data.ts";
import { type DType, isDType, itemSize } from "../../tensor/dtype.ts";
import { type Tensor, tensorOver } from "../../tensor/tensor.ts";

/** Where an array's elements belong in a tensor that is spread over ranks. */
export interface ShardLayout {
  /** The global shape. */
  readonly shape: readonly number[];
  /** By default, that of the array. Give it for types that JavaScript lacks, such as `bfloat16` in a `Uint16Array`. */
  readonly dtype?: DType;
  /** Where this rank's box begins. By default, at the tensor's first element. */
  readonly offset?: readonly number[];
  /** The box's length on each axis. By default it runs to the end of the tensor. */
  readonly size?: readonly number[];
  /** For a flat range, as in ZeRO: the array holds only elements `[start, end)` of the box, in row-major order. */
  readonly range?: readonly [start: number, end: number];
}

/** A box of a tensor, with its elements in row-major order. */
export interface ShardPart extends Box {
  /** A view of the array that was given, not a copy. */
  readonly data: TypedArray;
}

/** What one rank holds of a tensor. `shard` and `joinShards` make one. */
export interface Shard {
  /** Tells a shard from other state. */
  readonly [Symbol.toStringTag]: "Shard";
  readonly dtype: DType;
  /** The global shape. */
  readonly shape: readonly number[];
  /** None of them is empty. A flat range is a few. */
  readonly parts: readonly ShardPart[];
}

const ARRAY_DTYPES: Record<string, DType | undefined> = {
  Uint8Array: "uint8",
  Int8Array: "int8",
  Uint16Array: "uint16",
  Int16Array: "int16",
  Uint32Array: "uint32",
  Int32Array: "int32",
  BigUint64Array: "uint64",
  BigInt64Array: "int64",
  Float32Array: "float32",
  Float64Array: "float64",
};
const NO_BYTES = new ArrayBuffer(0);

/** The dtype that a bare array stands for. */
export function arrayDType(value: unknown): DType | undefined {
  return ArrayBuffer.isView(value) ? ARRAY_DTYPES[(value as TypedArray)[Symbol.toStringTag]] : undefined;
}

/**
 * Declares `data` to be this rank's part of a larger tensor. Saving reads the array, and loading fills it.
 *
 * @example
 * ```ts
 * shard(new Float32Array(2 * 6), { shape: [8, 6], offset: [4, 0], size: [2, 6] });
 * ```
 */
export function shard(data: TypedArray, layout: ShardLayout): Shard {
  const { shape, range } = layout;
  const dtype = dtypeOf(data, layout.dtype);
  if (!isShape(shape)) throw new RestitchError("invalid", `a shape is a list of counts, not ${JSON.stringify(shape)}`);
  const { offset = shape.map(() => 0), size = shape.map((length, axis) => length - offset[axis]) } = layout;
  if (!isShape(offset) || !isShape(size) || !fitsIn({ offset, size }, shape)) {
    throw new RestitchError("invalid", `${formatBox({ offset, size })} is not inside shape ${formatShape(shape)}`);
  }
  const [start, end] = range ?? [0, volume(size)];
  if (!isShape([start, end - start, volume(size) - end])) {
    throw new RestitchError("invalid", `range [${start}, ${end}) is not inside a box of ${volume(size)} elements`);
  }
  const width = itemSize(dtype) / data.BYTES_PER_ELEMENT;
  if (data.length !== (end - start) * width) {
    const what = range ? `range [${start}, ${end})` : `size ${formatShape(size)}`;
    throw new RestitchError("invalid", `${what} has ${end - start} elements, and its array ${data.length / width}`);
  }
  let taken = 0;
  const parts = rangeBoxes(size, start, end).map((box): ShardPart => {
    const from = taken;
    taken += volume(box.size) * width;
    const moved = box.offset.map((at, axis) => at + offset[axis]);
    return { offset: moved, size: box.size, data: data.subarray(from, taken) };
  });
  return { [Symbol.toStringTag]: "Shard", dtype, shape: [...shape], parts };
}

/** Several shards of one tensor, for a rank that holds more than one box of it. */
export function joinShards(shards: readonly Shard[]): Shard {
  const [first] = shards;
  if (!first || shards.some(({ dtype, shape }) => dtype !== first.dtype || !sameShape(shape, first.shape))) {
    throw new RestitchError("invalid", "only one or more shards of the same dtype and global shape can be joined");
  }
  return { ...first, parts: shards.flatMap(({ parts }) => parts) };
}

function dtypeOf(data: TypedArray, declared: DType | undefined): DType {
  const own = arrayDType(data);
  if (!own) throw new RestitchError("invalid", "a tensor's data must be a typed array, such as a Float32Array");
  if (declared === undefined || declared === own) return own;
  if (!isDType(declared)) throw new RestitchError("invalid", `${declared} is not a dtype`);
  const expected = tensorData(declared, [0], NO_BYTES).data;
  if (own === "uint8" || own === arrayDType(expected)) return declared;
  const [wanted, found] = [expected, data].map((array) => array[Symbol.toStringTag]);
  throw new RestitchError("invalid", `${declared} is held in a ${wanted}, not a ${found}`);
}

/** The boxes that make up elements `[start, end)` of `shape`, in order: at most two for each axis. */
function rangeBoxes(shape: Shape, start: number, end: number): Box[] {
  if (shape.length === 0) return start < end ? [{ offset: [], size: [] }] : [];
  const inner = shape.slice(1);
  const rowLength = volume(inner);
  const boxes: Box[] = [];
  for (let at = start; at < end; ) {
    const row = Math.floor(at / rowLength);
    const rows = at % rowLength === 0 ? Math.floor((end - at) / rowLength) : 0;
    const stop = Math.min(end, (row + Math.max(rows, 1)) * rowLength);
    const within = rangeBoxes(inner, at % rowLength, Math.min(rowLength, stop - row * rowLength));
    for (const { offset, size } of within) boxes.push({ offset: [row, ...offset], size: [Math.max(rows, 1), ...size] });
    at = stop;
  }
  return boxes;
}

/** Whether `value` is a shard, a `TensorData` or a bare typed array. A `Buffer` is bytes, and no tensor. */
export function isTensorValue(value: unknown): value is Shard | TensorData | TypedArray {
  if (typeof value !== "object" || value === null) return false;
  if (ArrayBuffer.isView(value)) return !Buffer.isBuffer(value) && arrayDType(value) !== undefined;
  if ((value as Shard)[Symbol.toStringTag] === "Shard") return true;
  return "dtype" in value && "shape" in value && ArrayBuffer.isView((value as TensorData).data);
}

export function asShard(value: Shard | TensorData | TypedArray): Shard {
  if (ArrayBuffer.isView(value)) return shard(value, { shape: [value.length] });
  return "parts" in value ? value : shard(value.data, { dtype: value.dtype, shape: value.shape });
}

/** Memory as the engine sees it. */
export function tensorIn(memory: MemoryRange, dtype: DType, shape: Shape): Tensor {
  const bytes = memoryBytes(memory);
  return tensorOver({ kind: "stored", dtype, bytes, position: 0, length: bytes.size }, shape);
}
