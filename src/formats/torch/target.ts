import type { PyValue } from "../../encodings/pickle/values.ts";
import { type Entry, isTensorEntry } from "../../state/entry.ts";
import { MASTER } from "../../state/optimizer.ts";
import { nest } from "../../state/tree.ts";
import { copyOf, type Tensor } from "../../tensor/tensor.ts";
import { consolidated } from "../dcp/lightning.ts";
import type { Writer } from "../writer.ts";
import { torchArchive } from "./write.ts";

export const writeTorch: Writer = async (snapshot, { report }) => {
  for (const name of snapshot.sideFiles.keys()) report.omitFile(name, "the output is a single file");
  // torch's optimizers update their state in place, and load it without copying. A step that the parts of a split
  // weight shared would count up once for each of them.
  const apart = new Set<Tensor>();
  const entries = consolidated(snapshot).map((entry): Entry => {
    const state = entry.role?.kind === "optimizer" ? entry.role.state : undefined;
    if (!isTensorEntry(entry) || state === undefined || state === MASTER) return entry;
    const { value: own } = entry;
    const value = apart.has(own) ? copyOf(own) : own;
    apart.add(value);
    return { ...entry, value };
  });
  const names = new Map<PyValue, string>(entries.map(({ name, value }) => [value, name]));
  const nameOf = (tensor: Tensor): string => names.get(tensor) ?? "a tensor in an object";
  return { kind: "file", segments: torchArchive(nest(entries, snapshot.tree), nameOf, apart) };
};
