import type { PyValue } from "../encodings/pickle/values.ts";
import { setProperty, toPlain } from "../state/plain.ts";
import { print } from "./output.ts";

/** Prints what JSON has no words for as strings: `"NaN"`, `"Infinity"`, integers beyond 2^53, and `"<cycle>"`. */
export function printJson(value: unknown): void {
  print(JSON.stringify(jsonSafe(value, new Set()), null, 2));
}

function jsonSafe(value: unknown, ancestors: Set<unknown>): unknown {
  if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) return String(value);
  if (typeof value !== "object" || value === null) return value;
  if (value instanceof Uint8Array) return { __class__: "bytes", hex: Buffer.from(value).toString("hex") };
  if (ancestors.has(value)) return "<cycle>";
  ancestors.add(value);
  const result = Array.isArray(value) ? value.map((item) => jsonSafe(item, ancestors)) : {};
  if (!Array.isArray(value)) {
    for (const [key, item] of value instanceof Map ? value : Object.entries(value))
      setProperty(result, key, jsonSafe(item, ancestors));
  }
  ancestors.delete(value);
  return result;
}

/** An object for `printJson`, in which a tensor is only described. */
export function describeObject(value: PyValue): unknown {
  return toPlain(value, ({ dtype, shape }) => ({ __class__: "torch.Tensor", dtype, shape }));
}
