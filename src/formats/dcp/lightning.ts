// Lightning gives DCP only its modules and optimizers, and saves the rest of the state, such as the step and the
// hyperparameters, with `torch.save` in `meta.pt` beside it.
import { entriesOf } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, entryAt, type Path } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import type { ReadOptions } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";

export const META_FILE = "meta.pt";

/** A file of that name which does not hold the rest of the state is someone else's, and stays a side file. */
export async function withMetaFile(snapshot: Snapshot, { check, weightsOnly }: ReadOptions): Promise<Snapshot> {
  const sideFiles = new Map(snapshot.sideFiles);
  const file = sideFiles.get(META_FILE);
  const meta = await (file &&
    readTorchFile(file, { check }).catch((error) => {
      if (!(error instanceof RestitchError && (weightsOnly || error.code === "unsupported"))) throw error;
      return undefined;
    }));
  const metaKeys = [...((meta && entriesOf(meta)?.keys()) || [])];
  const taken = new Set(snapshot.entries.map(({ name }) => name.split(".")[0]));
  if (!meta || metaKeys.length === 0 || metaKeys.some((key) => typeof key !== "string" || taken.has(key)))
    return snapshot;
  sideFiles.delete(META_FILE);
  const entries = flatten(meta).map((entry): Entry => ({ ...entry, role: { kind: "other" } }));
  return {
    ...snapshot,
    entries: [...snapshot.entries, ...entries],
    tree: meta,
    metaKeys: metaKeys as string[],
    sideFiles,
  };
}

/** The entries as Lightning's Trainer reads them from a single file. */
export function consolidated({ entries, metaKeys }: Snapshot): readonly Entry[] {
  if (!metaKeys?.includes("pytorch-lightning_version")) return entries;
  return entries.map((entry) => {
    const [top, ...rest] = entry.path;
    const index = /^optimizer_(\d+)$/.exec(String(top))?.[1];
    const container: Path = index ? ["optimizer_states", Number(index)] : [top === "model" ? "state_dict" : top];
    return { ...entry, ...entryAt([...container, ...rest], entry.value, entry.role) };
  });
}
