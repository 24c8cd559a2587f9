// Where torch's flat names and the nested state part ways: at tuples, and at dict keys that are not strings.
import { dict, entriesOf, itemsOf, lookup, type PyDict, PyTuple, type PyValue } from "../../encodings/pickle/values.ts";
import { type Entry, nameOf } from "../../state/entry.ts";
import { Tensor } from "../../tensor/tensor.ts";

/** A field of our own in the index, which torch ignores. For each entry, the keys that are not strings, by depth. */
const KEYS_FIELD = "restitch_keys";
const KEYS_VERSION = 1;

/** `dcp.save` and `dcp.load` enter dicts, and lists that hold a tensor or a dict. A tuple is one object to them. */
export function isOneObject(value: PyValue): boolean {
  if (Array.isArray(value)) return value.every(isOneObject);
  return value instanceof PyTuple || !(value instanceof Tensor || entriesOf(value));
}

/** torch makes every key a string, and an optimizer that is given "0" for 0 silently restores nothing. */
export function recordKeys(entries: readonly Entry[]): PyDict {
  const keys: PyDict = new Map();
  for (const { name, path } of entries) {
    const others = path.flatMap((step, depth) => (typeof step === "object" ? [[depth, step.key] as const] : []));
    if (others.length > 0) keys.set(name, new Map(others));
  }
  return new Map(keys.size > 0 ? [[KEYS_FIELD, dict({ version: KEYS_VERSION, keys })]] : []);
}

/** From what `recordKeys` wrote. In a checkpoint of torch's own, `param_groups` show which keys were numbers. */
export function withOriginalKeys(entries: Entry[], extras: PyDict): Entry[] {
  const record = extras.get(KEYS_FIELD);
  const recorded = lookup(record, "version") === KEYS_VERSION ? entriesOf(lookup(record, "keys")) : undefined;
  const numbered = new Map<string, PyValue>();
  for (const { name, value } of entries) {
    const optimizer = /^(.*)param_groups\.\d+\.params$/.exec(name)?.[1];
    if (optimizer === undefined) continue;
    for (const key of itemsOf(value) ?? []) if (typeof key === "number") numbered.set(`${optimizer}state.${key}`, key);
  }
  if (!recorded && numbered.size === 0) return entries;
  return entries.map((entry) => {
    const keys = entriesOf(recorded?.get(entry.name));
    const path = entry.path.map((step, depth) => {
      const key = keys?.has(depth) ? keys.get(depth) : numbered.get(nameOf(entry.path.slice(0, depth + 1)));
      return key === undefined || typeof step !== "string" || nameOf([{ key }]) !== step ? step : { key };
    });
    return { ...entry, path };
  });
}
