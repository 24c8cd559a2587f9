import { RestitchError } from "../errors.ts";
import { assertHeapLeft, MAX_NESTING, overLimit } from "../limits.ts";
import type { ByteSource } from "../tensor/source.ts";
import { lfsPointerIn } from "./lfs.ts";
import { Place, readText } from "./place.ts";

export type JsonObject = Record<string, unknown>;

export function isJsonObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const NON_FINITE_MARK = "\0number:";
const HEAP_PER_VALUE = 80;
/** No shorter text can be a danger to the heap. */
const LONG_TEXT = 2 ** 19;

/** Parses a JSON object as Python writes them, which allows `Infinity` and `NaN`. */
export function parseJsonObject(text: string, file: string): JsonObject {
  if (text.length > LONG_TEXT) assertHeapLeft(text.length + HEAP_PER_VALUE * mostValuesIn(text), file);
  const marked = /Infinity|NaN/.test(text) ? markNonFinite(text) : text;
  let value: unknown;
  try {
    value = JSON.parse(marked, marked === text ? undefined : reviveNonFinite);
  } catch (cause) {
    const fault = (cause as Error).message;
    throw lfsPointerIn(text, file) ?? new RestitchError("damaged", `it is not valid JSON (${fault})`, { file, cause });
  }
  if (!isJsonObject(value)) throw new RestitchError("damaged", "it does not hold a JSON object", { file });
  if (isDeeperThan(MAX_NESTING, value)) throw overLimit(`it is nested over ${MAX_NESTING} deep`, file);
  return value;
}

export async function readJsonObject(file: Place | ByteSource): Promise<JsonObject> {
  const bytes = file instanceof Place ? await file.openAsIs() : file;
  return parseJsonObject(await readText(bytes), bytes.name);
}

function isDeeperThan(depth: number, value: unknown): boolean {
  if (typeof value !== "object" || value === null) return false;
  return depth === 0 || Object.values(value).some((item) => isDeeperThan(depth - 1, item));
}

/** Each value but the first follows a comma or a bracket. */
function mostValuesIn(text: string): number {
  let count = 1;
  for (const mark of ",[{") for (let at = text.indexOf(mark); at >= 0; at = text.indexOf(mark, at + 1)) count++;
  return count;
}

function markNonFinite(text: string): string {
  // The closing quote is optional so that a string without one is not searched again from each quote inside it.
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|(-?Infinity|NaN)/g, (token, word) =>
    word ? JSON.stringify(NON_FINITE_MARK + word) : token,
  );
}

function reviveNonFinite(_key: string, value: unknown): unknown {
  const isMarked = typeof value === "string" && value.startsWith(NON_FINITE_MARK);
  return isMarked ? Number(value.slice(NON_FINITE_MARK.length)) : value;
}
