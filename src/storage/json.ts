import { RestitchError } from "../errors.ts";
import { MAX_NESTING, overLimit } from "../limits.ts";
import { lfsPointerIn } from "./lfs.ts";

export type JsonObject = Record<string, unknown>;

export function isJsonObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const NON_FINITE_MARK = "\0number:";

/** Parses a JSON object as Python writes them, which allows `Infinity` and `NaN`. */
export function parseJsonObject(text: string, file: string): JsonObject {
  let value: unknown;
  try {
    value = /Infinity|NaN/.test(text) ? parseWithNonFinite(text) : JSON.parse(text);
  } catch (cause) {
    throw (
      lfsPointerIn(text, file) ??
      new RestitchError("damaged", `it is not valid JSON (${(cause as Error).message})`, { file, cause })
    );
  }
  if (!isJsonObject(value)) throw new RestitchError("damaged", "it does not hold a JSON object", { file });
  if (isDeeperThan(MAX_NESTING, value)) throw overLimit(`it is nested over ${MAX_NESTING} deep`, file);
  return value;
}

function isDeeperThan(depth: number, value: unknown): boolean {
  if (typeof value !== "object" || value === null) return false;
  return depth === 0 || Object.values(value).some((item) => isDeeperThan(depth - 1, item));
}

function parseWithNonFinite(text: string): unknown {
  // The closing quote is optional so that a string without one is not searched again from each quote inside it.
  const marked = text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|(-?Infinity|NaN)/g, (token, word) =>
    word ? JSON.stringify(NON_FINITE_MARK + word) : token,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(NON_FINITE_MARK)
      ? Number(value.slice(NON_FINITE_MARK.length))
      : value,
  );
}
