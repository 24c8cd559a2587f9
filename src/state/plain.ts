// Python values as ordinary JavaScript ones. This loses type detail, so it is for callers and not for writing back.
import { type NumpyArray, numpyArrayOf } from "../encodings/pickle/numpy.ts";
import {
  attributesOf,
  entriesOf,
  itemsOf,
  objectOf,
  PyFloat,
  PyGlobal,
  PyObject,
  PyPersistentId,
  type PyValue,
} from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { MAX_NESTING } from "../limits.ts";
import { isComplex, itemSize } from "../tensor/dtype.ts";
import { elementReader, nestedElements } from "../tensor/elements.ts";
import { Tensor } from "../tensor/tensor.ts";
import { repr } from "./repr.ts";

/** Sets an own property, even one called `__proto__`. */
export function setProperty(target: object, key: string, value: unknown): void {
  Object.defineProperty(target, key, { value, enumerable: true, writable: true, configurable: true });
}

export function keyName(key: PyValue): string {
  return typeof key === "string" ? key : repr(key);
}

/** The entries of whatever reads as a dict: a dict of any class, or a Namespace. */
export function namedValuesOf(value: PyValue): ReadonlyMap<PyValue, PyValue> | undefined {
  return entriesOf(value) ?? attributesOf(objectOf(value, "argparse.Namespace", "types.SimpleNamespace"));
}

/**
 * Dicts and Namespaces become objects, sequences and sets arrays, and numpy values numbers or nested arrays. A class
 * or a dtype becomes its name. An instance of any other class becomes `{ __class__, ...attributes }`.
 */
export function toPlain(root: PyValue, plainTensor: (tensor: Tensor) => unknown): unknown {
  const made = new Map<PyValue, unknown>();
  const convert = (value: PyValue, depth: number): unknown => {
    if (value === null || typeof value !== "object") return value;
    if (value instanceof Uint8Array) return new Uint8Array(value);
    if (value instanceof PyFloat) return value.value;
    if (value instanceof PyGlobal) return value.path;
    if (value instanceof Tensor) return plainTensor(value);
    if (value instanceof PyPersistentId) return repr(value);
    if (made.has(value)) return made.get(value);
    if (depth > MAX_NESTING) throw new RestitchError("unsupported", `a value is nested over ${MAX_NESTING} deep`);
    const array = numpyArrayOf(value);
    if (array?.payload instanceof Uint8Array) return numpyValues(array, array.payload);
    const bytes = objectOf(value, "builtins.bytearray")?.args[0];
    if (bytes instanceof Uint8Array) return new Uint8Array(bytes);
    const isPath = value instanceof PyObject && value.type.startsWith("pathlib.");
    if (isPath && value.args.every((it) => typeof it === "string")) return value.args.join("/").replace(/^\/\//, "/");

    const items =
      itemsOf(objectOf(value, "builtins.set", "builtins.frozenset")?.args[0] ?? value) ?? (value as PyObject).items;
    const result = Array.isArray(items) ? [] : {};
    made.set(value, result);
    if (Array.isArray(result)) for (const item of items ?? []) result.push(convert(item, depth + 1));
    else
      for (const [key, item] of namedValuesOf(value) ?? fieldsOf(value as PyObject))
        setProperty(result, keyName(key), convert(item, depth + 1));
    return result;
  };
  return convert(root, 0);
}

export function fieldsOf(object: PyObject): [PyValue, PyValue][] {
  const fields: [PyValue, PyValue][] = [["__class__", object.type]];
  if (object.args.length > 0) fields.push(["__args__", object.args]);
  const attributes = attributesOf(object);
  if (!attributes && object.state !== undefined) fields.push(["__state__", object.state]);
  return [...fields, ...(attributes ?? [])];
}

function numpyValues({ dtype, shape, strides, bigEndian }: NumpyArray, payload: Uint8Array): unknown {
  const bytes = Buffer.from(payload);
  const width = itemSize(dtype) / (isComplex(dtype) ? 2 : 1);
  if (bigEndian) for (let at = 0; at < bytes.length; at += width) bytes.subarray(at, at + width).reverse();
  return bytes.length === 0 ? [] : nestedElements(shape, strides, elementReader(dtype, bytes));
}
