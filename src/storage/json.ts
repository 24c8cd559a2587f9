import { RestitchError } from "../errors.ts";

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
    throw new RestitchError("damaged", `it is not valid JSON (${(cause as Error).message})`, { file, cause });
  }
  if (!isJsonObject(value)) throw new RestitchError("damaged", "it does not hold a JSON object", { file });
  return value;
}

function parseWithNonFinite(text: string): unknown {
  const marked = text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|(-?Infinity|NaN)/g, (token, word) =>
    word ? JSON.stringify(NON_FINITE_MARK + word) : token,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(NON_FINITE_MARK)
      ? Number(value.slice(NON_FINITE_MARK.length))
      : value,
  );
}
