// How torch spells tensors in a pickle, in both directions.
import { getOrInsert } from "../../collections.ts";
import type { UnpickleHooks } from "../../encodings/pickle/read.ts";
import {
  call,
  entriesOf,
  itemsOf,
  lookup,
  objectOf,
  PyGlobal,
  type PyObject,
  PyPersistentId,
  PyTuple,
  type PyValue,
  tuple,
} from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_BROADCAST_BYTES, overLimit } from "../../limits.ts";
import { option } from "../../option-names.ts";
import { formatShape, isShape, rowMajorStrides, type Shape, volume } from "../../tensor/box.ts";
import { type DType, isDType, itemSize } from "../../tensor/dtype.ts";
import { type ByteRange, converted, type Source } from "../../tensor/source.ts";
import { copyOf, Tensor, tensorOver } from "../../tensor/tensor.ts";

/** Dtypes that came later have no class, and are given beside an untyped storage. */
const STORAGE_CLASSES: ReadonlyMap<DType, string> = new Map([
  ["float32", "FloatStorage"],
  ["float64", "DoubleStorage"],
  ["float16", "HalfStorage"],
  ["bfloat16", "BFloat16Storage"],
  ["int64", "LongStorage"],
  ["int32", "IntStorage"],
  ["int16", "ShortStorage"],
  ["int8", "CharStorage"],
  ["uint8", "ByteStorage"],
  ["bool", "BoolStorage"],
  ["complex64", "ComplexFloatStorage"],
  ["complex128", "ComplexDoubleStorage"],
]);

const STORAGE_DTYPES = new Map<string, DType>([
  ...Array.from(STORAGE_CLASSES, ([dtype, name]) => [name, dtype] as const),
  ["UntypedStorage", "uint8"],
  ["QInt8Storage", "int8"],
  ["QUInt8Storage", "uint8"],
  ["QInt32Storage", "int32"],
]);

/** torchao's float8 training casts a weight as it is used, and keeps the weight itself in `_tensor`. */
const FLOAT8_TRAINING_WEIGHT = /^(torchao|float8_experimental)\.[\w.]+\.WeightWith\w+Float8CastTensor$/;

const UNREAD_SUBCLASS = "a tensor subclass that cannot be read";

const ORDERED_DICT = new PyGlobal("collections", "OrderedDict");

export function dtypeGlobal(dtype: DType): PyGlobal {
  return new PyGlobal("torch", dtype);
}

export function dtypeOf(value: PyValue | undefined): DType | undefined {
  return value instanceof PyGlobal && value.module === "torch" && isDType(value.name) ? value.name : undefined;
}

/** The refusal of a tensor subclass that keeps its values in a form of its own. Nothing for any other value. */
export function unreadSubclass(value: PyValue | undefined): RestitchError | undefined {
  const type = objectOf(value, "torch._tensor._rebuild_from_type_v2")?.args[1];
  if (!(type instanceof PyGlobal)) return undefined;
  if (!/\.OptimState\w+$/.test(type.path))
    return new RestitchError("unsupported", `${type.path} is ${UNREAD_SUBCLASS}`);
  return new RestitchError("unsupported", `torchao's low-bit optimizer state, ${type.name}, is ${UNREAD_SUBCLASS}`, {
    hint: `Convert the weights with ${option("weightsOnly")}`,
  });
}

/** Such a tensor's record was read whole, so it shows no damage. */
export function isUnreadSubclass({ reason }: RestitchError): boolean {
  return reason.endsWith(UNREAD_SUBCLASS);
}

export function torchSize(shape: Shape): PyObject {
  return call(new PyGlobal("torch", "Size"), new PyTuple([...shape]));
}

export interface StorageId {
  readonly key: string;
  readonly dtype: DType;
  readonly byteLength: number;
  /** Files from before torch 0.4 can name a part of a storage: where that begins, in elements. */
  readonly skip: number;
}

export function storageIdOf(id: PyValue): StorageId | undefined {
  const [kind, type, key, , count, view] = itemsOf(id) ?? [];
  if (kind !== "storage") return undefined;
  const dtype = type instanceof PyGlobal ? STORAGE_DTYPES.get(type.name) : undefined;
  const numbers = [count, itemsOf(view)?.[1] ?? 0];
  if (!dtype || typeof key !== "string" || !isShape(numbers)) {
    const name = type instanceof PyGlobal ? type.path : "unnamed";
    throw new RestitchError("unsupported", `a storage of class ${name} cannot be read`);
  }
  return { key, dtype, byteLength: numbers[0] * itemSize(dtype), skip: numbers[1] };
}

/** The bytes of a storage. */
export interface StorageRange extends ByteRange {
  readonly crc?: number;
}

/** How a tensor was wrapped when it was read: as a Parameter, or with attributes. It is written back the same way. */
const spellings = new WeakMap<Tensor, (plain: PyObject) => PyValue>();

/** Hooks that turn torch's records into lazy tensors. A storage becomes a flat tensor, and others are views of it. */
export function tensorHooks(find: (id: StorageId) => StorageRange, bigEndian = false): UnpickleHooks {
  const storages = new Map<Tensor, { id: StorageId; range: StorageRange }>();
  const sources = new Map<string, Source>();
  const sourceOf = (key: string, { bytes, position, length, crc }: StorageRange, dtype: DType): Source =>
    getOrInsert(sources, `${dtype} ${key}`, () => {
      const source: Source = { kind: "stored", dtype, bytes, position, length, crc };
      return bigEndian && itemSize(dtype) > 1 ? converted(source, "swap-bytes") : source;
    });

  const view = (
    [storage, offset, size, stride]: PyValue[],
    dtypeName?: PyValue,
    flags?: PyValue,
  ): Tensor | undefined => {
    const found = storages.get(storage as Tensor);
    const [start, shape, strides]: unknown[] = [[offset], itemsOf(size), itemsOf(stride)];
    if (!found || !isShape(start) || !isShape(shape) || !isShape(strides) || shape.length !== strides.length) {
      throw new RestitchError("damaged", "a tensor's record is malformed");
    }
    const dtype = dtypeName === undefined ? found.id.dtype : dtypeOf(dtypeName);
    if (!dtype) return undefined;
    const first = start[0] + found.id.skip;
    const needed =
      (shape.reduce((last, length, axis) => last + (length - 1) * strides[axis], first) + 1) * itemSize(dtype);
    if ((volume(shape) > 0 && needed > found.range.length) || !Number.isSafeInteger(volume(shape) * itemSize(dtype))) {
      const sizes = `needs ${needed} bytes of storage ${found.id.key}, which has ${found.range.length}`;
      throw new RestitchError("damaged", `a tensor of shape ${formatShape(shape)} ${sizes}`);
    }
    if (volume(shape) * itemSize(dtype) - found.range.length > MAX_BROADCAST_BYTES) {
      const stored = `${found.range.length} stored bytes`;
      throw overLimit(`a tensor of shape ${formatShape(shape)} repeats ${stored} to over ${MAX_BROADCAST_BYTES}`);
    }
    let source = sourceOf(found.id.key, found.range, dtype);
    if (entriesOf(flags)?.get("conj") === true) source = converted(source, "conjugate");
    if (entriesOf(flags)?.get("neg") === true) source = converted(source, "negate");
    return tensorOver(source, shape, first, strides);
  };

  const rebuild = (callable: PyGlobal, args: PyValue[]): Tensor | undefined => {
    switch (callable.path) {
      case "torch._utils._rebuild_tensor":
      case "torch._utils._rebuild_tensor_v2":
        return view(args, undefined, args[6]);
      case "torch._utils._rebuild_tensor_v3":
        return view(args, args[6] ?? null, args[7]);
      case "torch._utils._rebuild_device_tensor_from_cpu_tensor":
        return args[0] instanceof Tensor && dtypeOf(args[1]) === args[0].dtype ? args[0] : undefined;
      case "torch._utils._rebuild_parameter":
      case "torch._utils._rebuild_parameter_with_state":
        return args[0] instanceof Tensor
          ? spelled(args[0], (plain) => call(callable, plain, ...args.slice(1)))
          : undefined;
      case "torch._tensor._rebuild_from_type_v2": {
        const [inner, type, innerArgs, state] = args;
        const weight = type instanceof PyGlobal && FLOAT8_TRAINING_WEIGHT.test(type.path) && lookup(state, "_tensor");
        if (weight instanceof Tensor) return weight;
        const isPlain = inner instanceof PyGlobal && inner.name.startsWith("_rebuild_tensor") && state !== undefined;
        const tensor = isPlain ? rebuild(inner, itemsOf(innerArgs) ?? []) : undefined;
        return (
          tensor && spelled(tensor, (plain) => call(callable, plain.callable, type, new PyTuple(plain.args), state))
        );
      }
      default:
        return undefined;
    }
  };

  return {
    call: rebuild,
    persistent(persistentId) {
      const id = storageIdOf(persistentId);
      if (!id) return undefined;
      const range = find(id);
      if (range.length < id.byteLength) {
        const reason = `storage ${id.key} has ${range.length} bytes, and should have ${id.byteLength}`;
        throw new RestitchError("damaged", reason);
      }
      const flat = tensorOver(sourceOf(id.key, range, id.dtype), [id.byteLength / itemSize(id.dtype)]);
      const storage = spelled(flat, (plain) => plain.args[0]);
      storages.set(storage, { id, range });
      return storage;
    },
  };
}

function spelled(tensor: Tensor, spell: (plain: PyObject) => PyValue): Tensor {
  const copy = copyOf(tensor);
  spellings.set(copy, spell);
  return copy;
}

/** The record for a row-major tensor that has storage `key` to itself. */
export function spellTensor(tensor: Tensor, key: string): PyValue {
  const { dtype, shape, count, byteLength } = tensor;
  const typed = STORAGE_CLASSES.get(dtype);
  const type = typed ? new PyGlobal("torch", typed) : new PyGlobal("torch.storage", "UntypedStorage");
  const storage = new PyPersistentId(tuple("storage", type, key, "cpu", typed ? count : byteLength));
  const args = [storage, 0, new PyTuple([...shape]), new PyTuple(rowMajorStrides(shape)), false, call(ORDERED_DICT)];
  const plain = typed
    ? call(new PyGlobal("torch._utils", "_rebuild_tensor_v2"), ...args)
    : call(new PyGlobal("torch._utils", "_rebuild_tensor_v3"), ...args, dtypeGlobal(dtype));
  return spellings.get(tensor)?.(plain) ?? plain;
}
