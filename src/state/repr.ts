import {
  attributesOf,
  entriesOf,
  PyFloat,
  PyGlobal,
  PyObject,
  PyPersistentId,
  PyTuple,
  type PyValue,
} from "../encodings/pickle/values.ts";
import { formatShape } from "../tensor/box.ts";
import { Tensor } from "../tensor/tensor.ts";

const MAX_DEPTH = 4;
const MAX_ITEMS = 16;

/** Close to Python's `repr`, with long and deep values cut short. It names non-string keys, too. */
export function repr(value: PyValue, depth = 0): string {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value === "string") return `'${value.replace(/['\\]/g, "\\$&")}'`;
  if (typeof value !== "object") return String(value).replace("Infinity", "inf").replace("NaN", "nan");
  if (value instanceof PyFloat) return Math.abs(value.value) < 1e21 ? value.value.toFixed(1) : String(value.value);
  if (value instanceof PyGlobal) return value.path;
  if (value instanceof Uint8Array) return `<${value.length} bytes>`;
  if (value instanceof Tensor) return `<${value.dtype} ${formatShape(value.shape)}>`;
  if (depth >= MAX_DEPTH) return "...";

  const inner = (item: PyValue): string => repr(item, depth + 1);
  const join = <T>(items: T[], show: (item: T) => string): string =>
    [...items.slice(0, MAX_ITEMS).map(show), ...(items.length > MAX_ITEMS ? ["..."] : [])].join(", ");
  if (value instanceof PyPersistentId) return `<stored ${inner(value.id)}>`;
  if (value instanceof PyTuple) return `(${join(value.items, inner)}${value.items.length === 1 ? "," : ""})`;
  if (Array.isArray(value)) return `[${join(value, inner)}]`;
  const entries = entriesOf(value);
  if (entries || !(value instanceof PyObject)) {
    return `{${join([...(entries ?? [])], ([key, item]) => `${inner(key)}: ${inner(item)}`)}}`;
  }
  const attributes = join([...(attributesOf(value) ?? [])], ([key, item]) => `${key}=${inner(item)}`);
  return `${value.type}(${[join(value.args, inner), attributes].filter(Boolean).join(", ")})`;
}
