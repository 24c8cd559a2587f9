// An item that is one JSON file, as Python would load it.
import { float, type PyValue } from "../../encodings/pickle/values.ts";
import type { Entry } from "../../state/entry.ts";
import { flatten } from "../../state/tree.ts";
import { isJsonObject, parseJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { integer } from "./aggregate.ts";

/** `JSON.parse` would round a 64-bit seed and take `1.0` for `1`, so numbers cross it as marked strings. */
const NUMBER_MARK = "\0";
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)/g;

export async function readJsonItem(file: Place, item: string): Promise<Entry[]> {
  const marked = (await file.readText()).replace(STRING_OR_NUMBER, (token, number) =>
    number ? JSON.stringify(NUMBER_MARK + number) : token,
  );
  return flatten(toPython(parseJsonObject(`{"item": ${marked}}`, file.path).item), [item]);
}

function toPython(value: unknown): PyValue {
  if (Array.isArray(value)) return value.map(toPython);
  if (isJsonObject(value)) return new Map(Object.entries(value).map(([key, item]) => [key, toPython(item)]));
  if (typeof value !== "string" || !value.startsWith(NUMBER_MARK)) return value as PyValue;
  const text = value.slice(NUMBER_MARK.length);
  return /^-?\d+$/.test(text) ? integer(BigInt(text)) : float(Number(text));
}
