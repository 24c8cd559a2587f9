// A checkpoint's objects as descriptions from which Python builds them again, so that it unpickles nothing.
import { numpyArrayOf } from "../../encodings/pickle/numpy.ts";
import { entriesOf, itemsOf, objectOf, PyFloat, PyObject, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_NESTING } from "../../limits.ts";
import { fieldsOf, namedValuesOf, toPlain } from "../../state/plain.ts";
import { Tensor } from "../../tensor/tensor.ts";

/**
 * A value that JSON has is itself, and any other is an object with a `kind`. A container has an `id`, by which it is
 * named wherever it comes again. python/restitch_checkpoint/_objects.py is the other end.
 */
export function describeValue(root: PyValue, describeTensor: (tensor: Tensor) => object): unknown {
  const ids = new Map<PyValue, number>();
  const describe = (value: PyValue, depth: number): unknown => {
    if (value === null || typeof value !== "object") return value;
    if (value instanceof PyFloat) return { kind: "float", text: Object.is(value.value, -0) ? "-0" : `${value.value}` };
    if (value instanceof Tensor) return { kind: "tensor", ...describeTensor(value) };
    if (ids.has(value)) return { kind: "again", id: ids.get(value) };
    if (depth > MAX_NESTING) throw new RestitchError("unsupported", `a value is nested over ${MAX_NESTING} deep`);
    const array = numpyArrayOf(value);
    if (array?.payload instanceof Uint8Array) return { kind: "array", ...array };
    const container = containerOf(value);
    if (!container) return toPlain(value, () => null);
    const id = ids.size;
    ids.set(value, id);
    return { kind: container.kind, id, items: container.items.map((item) => describe(item, depth + 1)) };
  };
  return describe(root, 0);
}

/** The `items` of a dict or a Namespace are its keys and values in turn. */
function containerOf(value: PyValue): { kind: string; items: PyValue[] } | undefined {
  const pairs = (entries: Iterable<[PyValue, PyValue]>): PyValue[] => [...entries].flat();
  const named = namedValuesOf(value);
  if (named) return { kind: entriesOf(value) ? "dict" : "namespace", items: pairs(named) };
  const items = itemsOf(value);
  if (items) return { kind: Array.isArray(value) ? "list" : "tuple", items };
  if (!(value instanceof PyObject) || value.type === "builtins.bytearray" || value.type.startsWith("pathlib.")) return;
  if (objectOf(value, "builtins.set", "builtins.frozenset"))
    return { kind: "set", items: itemsOf(value.args[0]) ?? [] };
  return value.items ? { kind: "list", items: value.items } : { kind: "dict", items: pairs(fieldsOf(value)) };
}
