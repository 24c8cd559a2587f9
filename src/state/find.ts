import { abridged } from "../collections.ts";
import { attributesOf, entriesOf, itemsOf, type PyValue } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { type Entry, pathWithout } from "./entry.ts";
import { keyName } from "./plain.ts";
import type { Snapshot } from "./snapshot.ts";
import { nest } from "./tree.ts";

/** The value at a dotted path: an entry, a group of entries, or something inside an object. */
export function findValue({ entries, origin }: Snapshot, path: string): PyValue {
  const exact = entries.filter(({ name }) => name === path);
  if (exact.length > 1)
    throw new RestitchError("invalid", "two different entries have this name", { file: origin, tensor: path });
  if (exact.length === 1) return intact(exact[0]);
  const below = entries.filter(({ name }) => name.startsWith(`${path}.`));
  const relative = (entry: Entry): Entry => ({
    ...entry,
    value: intact(entry),
    path: pathWithout(entry.path, path.length + 1),
  });
  if (below.length > 0) return nest(below.map(relative));
  const parts = path.split(".");
  const missing = (found: number, choices: string[]): RestitchError => {
    const owner = found === 0 ? "the checkpoint" : JSON.stringify(parts.slice(0, found).join("."));
    const distinct = [...new Set(choices)];

    const fuller = entries.find(({ name }) => name.endsWith(`.${path}`));
    const choice = fuller ? `. Did you mean ${JSON.stringify(fuller.name)}?` : "";
    const hint = distinct.length > 0 ? `It has ${abridged(distinct)}${choice}` : undefined;
    const reason = `${owner} has no ${JSON.stringify(parts[found])}`;
    return new RestitchError("not-found", reason, { file: origin, tensor: path, hint });
  };
  for (let found = parts.length - 1; ; found--) {
    const prefix = parts.slice(0, found).join(".");
    const start = found === 0 ? "" : `${prefix}.`;
    const siblings = entries.filter(({ name }) => name !== "" && name.startsWith(start));
    const holder = entries.find(({ name }) => name === prefix);
    const keys = siblings.map(({ name }) => name.slice(start.length).split(".")[0]);
    if (keys.length > 0 || (!holder && found === 0)) throw missing(found, keys);
    if (!holder) continue;
    let value = intact(holder);
    for (let index = found; index < parts.length; index++) {
      const children = childrenOf(value);
      const child = children.get(parts[index]);
      if (child === undefined) throw missing(index, [...children.keys()]);
      value = child;
    }
    return value;
  }
}

function intact({ value, damage }: Entry): PyValue {
  if (damage) throw damage;
  return value;
}

function childrenOf(value: PyValue): Map<string, PyValue> {
  const children = entriesOf(value) ?? attributesOf(value) ?? itemsOf(value) ?? [];
  return new Map([...children.entries()].map(([key, child]) => [keyName(key), child]));
}
