// JavaScript values as the Python values that a trainer expects to find.
import { isDeepStrictEqual } from "node:util";
import {
  entriesOf,
  float,
  itemsOf,
  PyFloat,
  PyGlobal,
  PyObject,
  PyTuple,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { nameOf, type Path } from "../../state/entry.ts";
import { keyName, toPlain } from "../../state/plain.ts";
import { sameShape, volume } from "../../tensor/box.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { assertShallow, isPlainObject, isStateful } from "./leaves.ts";
import { asShard, isTensorValue, type Shard, tensorIn } from "./shard.ts";

/** The settings of torch's optimizers, schedulers and gradient scaler that are floats even with no fraction. */
const FLOAT_KEY =
  /(^|[._])(lrs?|learning_rate|betas?\d?|eps|decay|momentum|dampening|alpha|rho|gamma|lambd|etas|eta_min|factor|scale|loss)$/;
const TUPLE_KEY = /(^|\.)(betas|etas|step_sizes)$/;

/**
 * A copy of `value`, which stands at `path`. JavaScript has one kind of number and of list, so the kind comes from
 * `loaded`, the Python value that a load last found there, and otherwise from the key.
 */
export function toPython(value: unknown, path: Path, loaded?: PyValue): PyValue {
  const key = String(path.findLast((step) => typeof step === "string"));
  switch (typeof value) {
    case "undefined":
      return null;
    case "boolean":
      return value;
    case "bigint":
      return Number.isSafeInteger(Number(value)) ? Number(value) : value;
    case "number": {
      const wasFloat = loaded instanceof PyFloat || (typeof loaded === "number" && !Number.isInteger(loaded));
      const isFloat = wasFloat || (loaded === undefined && FLOAT_KEY.test(key)) || Object.is(value, -0);
      return isFloat || !Number.isSafeInteger(value) ? float(value) : value;
    }
  }
  if (isUnchanged(value, loaded)) return loaded as PyValue;
  if (value === null || typeof value === "string") return value;
  assertShallow(path.length);
  if (isStateful(value)) return toPython(value.stateDict(), path, loaded);
  if (isTensorValue(value)) return copyOfUnsharded(asShard(value), path);
  if (Buffer.isBuffer(value)) return new Uint8Array(value);
  if (Array.isArray(value)) {
    const before = itemsOf(loaded);
    const items = Array.from(value, (item, index) => toPython(item, [...path, index], before?.[index]));
    return (before ? loaded instanceof PyTuple : TUPLE_KEY.test(key)) ? new PyTuple(items) : items;
  }
  if (value instanceof Map || isPlainObject(value)) {
    const before = entriesOf(loaded);
    const keysBefore = new Map(Array.from(before?.keys() ?? [], (each) => [keyName(each), each]));
    const entries: [PyValue, unknown][] =
      value instanceof Map
        ? Array.from(value, ([each, item]) => [toPython(each, []), item])
        : Object.entries(value).map(([each, item]) => [keysBefore.get(each) ?? each, item]);
    return new Map(entries.map(([each, item]) => [each, toPython(item, [...path, keyName(each)], before?.get(each))]));
  }
  const kind = typeof value === "object" ? (value.constructor?.name ?? "object") : typeof value;
  throw new RestitchError("invalid", `a ${kind} cannot be saved`, {
    tensor: nameOf(path),
    hint: "Use plain values and typed arrays, or give it stateDict() and loadStateDict()",
  });
}

/** What has no JavaScript form of its own, such as a numpy array or a class instance, goes back as it came. */
function isUnchanged(value: unknown, loaded: PyValue | undefined): boolean {
  if (!(loaded instanceof PyObject || loaded instanceof PyGlobal || loaded instanceof Uint8Array)) return false;
  return isDeepStrictEqual(
    toPlain(loaded, (tensor) => tensor),
    value,
  );
}

function copyOfUnsharded({ dtype, shape, parts }: Shard, path: Path): Tensor {
  if (volume(shape) === 0) return new Tensor(dtype, shape, []);
  if (parts.length !== 1 || !sameShape(parts[0].size, shape)) {
    throw new RestitchError("invalid", "a shard cannot be part of one rank's own state", { tensor: nameOf(path) });
  }
  const { buffer, byteOffset, byteLength } = parts[0].data;
  return tensorIn(new Uint8Array(buffer, byteOffset, byteLength).slice(), dtype, shape);
}
