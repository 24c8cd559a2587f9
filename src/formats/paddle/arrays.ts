// How Paddle spells a tensor in a pickle, in both directions: always as a numpy array.

import { NUMPY_DTYPES, numpyArrayOf } from "../../encodings/pickle/numpy.ts";
import { Payload } from "../../encodings/pickle/outline.ts";
import { encodeText } from "../../encodings/pickle/spelling.ts";
import { lookup, objectOf, PyGlobal, PyObject, PyTuple, type PyValue, tuple } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { memoryBytes, wholeRange } from "../../storage/bytes.ts";
import { decodedBytes } from "../../storage/decoded.ts";
import { formatShape, volume } from "../../tensor/box.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { type ByteRange, converted, type Source } from "../../tensor/source.ts";
import { piecesIn, Tensor, tensorOver } from "../../tensor/tensor.ts";

/** numpy lacks these dtypes, so Paddle stores their bits as integers. */
export const STORED_AS: ReadonlyMap<DType, DType> = new Map([
  ["bfloat16", "uint16"],
  ["float8_e4m3fn", "int8"],
  ["float8_e5m2", "int8"],
]);

const CODES = new Map(Array.from(NUMPY_DTYPES, ([code, dtype]) => [dtype, code]));
/** numpy 2 still loads these names of numpy 1. */
const RECONSTRUCT = new PyGlobal("numpy.core.multiarray", "_reconstruct");
const RECONSTRUCT_ARGS = [new PyGlobal("numpy", "ndarray"), tuple(0), Buffer.from("b")];
const DTYPE = new PyGlobal("numpy", "dtype");

/** The name that Paddle gave a tensor, such as `linear_0.w_0`. Optimizer files go by it, so it is written back. */
export const internalNames = new WeakMap<Tensor, string>();

/** The array inside one of the wrappings that only Paddle uses, and the tensor's internal name if that has one. */
export function unwrap(value: PyValue): { array: PyValue; name?: string } | undefined {
  const pair = objectOf(value, "builtins.tuple")?.args[0] ?? value;
  if (pair instanceof PyTuple && pair.items.length === 2) {
    const [name, array] = pair.items;
    if (typeof name === "string") return { array, name };
  }
  const [code, variables] = objectOf(value, "builtins.eval")?.args ?? [];
  const array =
    code === "data"
      ? lookup(variables, "data")
      : objectOf(value, "paddle.framework.io_utils._reconstruct_dense_tensor_data")?.args[0];
  return array === undefined ? undefined : { array };
}

/** A numeric array as a lazy tensor. A numpy scalar, such as a learning rate, is not one. `crcs` go by position. */
export function tensorOf(value: PyValue, crcs?: ReadonlyMap<number, number>): Tensor | undefined {
  const array = value instanceof PyObject && !value.type.endsWith(".scalar") ? numpyArrayOf(value) : undefined;
  if (!array) return undefined;
  const { dtype, shape, strides, bigEndian, payload } = array;
  const length = volume(shape) * itemSize(dtype);
  const range = rangeOf(payload, length);
  if (range?.length !== length) {
    const found = range ? `, and has ${range.length}` : "";
    throw new RestitchError("damaged", `an array of ${dtype} ${formatShape(shape)} needs ${length} bytes${found}`);
  }
  const source: Source = { kind: "stored", dtype, ...range, crc: crcs?.get(range.position) };
  return tensorOver(bigEndian ? converted(source, "swap-bytes") : source, shape, 0, strides);
}

function rangeOf(payload: PyValue, length: number): ByteRange | undefined {
  if (payload instanceof Payload) return payload.range;
  if (payload instanceof Uint8Array) return wholeRange(memoryBytes(payload));
  // Python 2 has no type for bytes but str.
  if (typeof payload === "string") return wholeRange(memoryBytes(encodeText(payload)));
  // Protocol 2 has no opcode for bytes, and spells them as text: one or two bytes for each.
  const text = objectOf(payload, "_codecs.encode")?.args[0];
  if (!(text instanceof Payload)) return undefined;
  const fits = text.range.length >= length && text.range.length <= 2 * length;
  return fits ? wholeRange(decodedBytes(text.range, "latin1", length)) : undefined;
}

/** The same bits under another dtype of the same size. */
export function reinterpret(tensor: Tensor, dtype: DType): Tensor {
  if (tensor.dtype === dtype) return tensor;
  const retype = (source: Source): Source =>
    source.kind === "converted" ? converted(retype(source.from), source.conversion) : { ...source, dtype };
  const pieces = piecesIn(tensor).map((piece) => ({ ...piece, source: retype(piece.source) }));
  return new Tensor(dtype, tensor.shape, pieces);
}

/** Paddle has no uint16: that is how it stores bfloat16. */
export function asPaddleReads(tensor: Tensor): Tensor {
  return tensor.dtype === "uint16" ? reinterpret(tensor, "bfloat16") : tensor;
}

/** The record of a numpy array, with `tensor` in the place of its bytes. */
export function spellArray(tensor: Tensor, name: string): PyObject {
  const { dtype, shape } = tensor;
  const code = /^uint(16|32|64)$/.test(dtype) ? undefined : CODES.get(STORED_AS.get(dtype) ?? dtype);
  if (!code) {
    const hint = `Leave it out with ${option("exclude")}`;
    throw new RestitchError("unsupported", `Paddle has no dtype ${dtype}`, { tensor: name, hint });
  }
  const order = itemSize(dtype) === 1 ? "|" : "<";
  const type = new PyObject("call", DTYPE, [code, false, true], tuple(3, order, null, null, null, -1, -1, 0));
  return new PyObject("call", RECONSTRUCT, RECONSTRUCT_ARGS, tuple(1, tuple(...shape), type, false, tensor));
}
