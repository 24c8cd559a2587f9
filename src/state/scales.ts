import { isNarrowFloat } from "../tensor/dtype.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "./entry.ts";

/**
 * The scale of each 8- or 4-bit float weight that has one, by the weight's name. Under each of these names, even
 * `_scale_inv`, it is what the stored values are to be multiplied by.
 */
export function findScales(entries: readonly Entry[]): Map<string, TensorEntry> {
  const scales = new Map<string, TensorEntry>();
  const narrow = entries.filter((entry) => isTensorEntry(entry) && isNarrowFloat(entry.value.dtype));
  if (narrow.length === 0) return scales;
  const tensors = new Map(entries.filter(isTensorEntry).map((entry) => [entry.name, entry]));
  for (const { name } of narrow) {
    const spellings = [`${name}_scale_inv`, `${name}_scale`, name.replace(/(?<=^|\.)weight$/, "scale")];
    const found = spellings.find((spelling) => spelling !== name && tensors.has(spelling));
    if (found !== undefined) scales.set(name, tensors.get(found) as TensorEntry);
  }
  return scales;
}
