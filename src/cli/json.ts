import type { PyValue } from "../encodings/pickle/values.ts";
import { countObjects, MAX_REPEATS, overLimit } from "../limits.ts";
import { setProperty, toPlain } from "../state/plain.ts";
import { print } from "./output.ts";

/** Prints what JSON has no words for as strings: `"NaN"`, `"Infinity"`, integers beyond 2^53, and `"<cycle>"`. */
export function printJson(value: unknown): void {
  print(JSON.stringify(jsonSafe(value), null, 2));
}

function jsonSafe(root: unknown): unknown {
  const [ancestors, entered] = [new Set<unknown>(), new Set<unknown>()];
  let [repeats, hasCycle] = [0, false];
  const convert = (value: unknown): unknown => {
    if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) return String(value);
    if (typeof value !== "object" || value === null) return value;
    if (value instanceof Uint8Array) return { __class__: "bytes", hex: Buffer.from(value).toString("hex") };
    countObjects();
    hasCycle ||= ancestors.has(value);
    if (ancestors.has(value)) return "<cycle>";
    // Plain sharing was measured when the file was read. The paths through cycles can be far more.
    if (entered.has(value) && ++repeats > MAX_REPEATS)
      throw overLimit(`values that refer to each other would be printed over ${MAX_REPEATS} times`);
    ancestors.add(value);
    if (hasCycle) entered.add(value);
    const result = Array.isArray(value) ? value.map(convert) : {};
    if (!Array.isArray(value)) {
      for (const [key, item] of value instanceof Map ? value : Object.entries(value))
        setProperty(result, key, convert(item));
    }
    ancestors.delete(value);
    return result;
  };
  return convert(root);
}

/** An object for `printJson`, in which a tensor is only described. */
export function describeObject(value: PyValue): unknown {
  return toPlain(value, ({ dtype, shape }) => ({ __class__: "torch.Tensor", dtype, shape }));
}
