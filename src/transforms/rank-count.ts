// Proves that no rank is missing from files that record neither how many ranks there were nor the tensors' shapes.
import { RestitchError } from "../errors.ts";
import { readConfig, textConfigOf } from "../models/model-files.ts";
import { EMBEDDING } from "../models/ties.ts";
import { option } from "../option-names.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { formatShape, isShape, sameShape } from "../tensor/box.ts";

/** `source` is as it was read, and `configured` has the config that the user gave. */
export async function assertAllRanks(source: Snapshot, configured: Snapshot, stated?: number): Promise<void> {
  const { ranks = 1, origin: file } = source;
  if (stated !== undefined && stated !== ranks)
    throw new RestitchError("damaged", `it holds the files of ${ranks} ranks, not of ${stated}`, { file });
  if (stated !== undefined || !source.mayLackLastRanks) return;

  const text = textConfigOf(await readConfig(configured.sideFiles));
  const shape = [text.vocab_size, text.hidden_size ?? text.n_embd];
  const embedding = source.entries.filter(isTensorEntry).find(({ name }) => EMBEDDING.test(name));
  const hint = `If ${ranks} ranks saved it, pass ${option("sourceRanks", ranks)}`;
  if (!embedding || !isShape(shape)) {
    const reason = `nothing shows that rank ${ranks - 1} was the last, and without a later one its tensors would be cut short`;
    const orConfig = `A language model's ${option("config")} shows it too`;
    throw new RestitchError("invalid", reason, { file, hint: `${hint}. ${orConfig}` });
  }
  if (sameShape(embedding.value.shape, shape)) return;
  const reason = `its shards make ${formatShape(embedding.value.shape)} and the config ${formatShape(shape)}, so the last ranks may be missing`;
  throw new RestitchError("damaged", reason, { file, tensor: embedding.name, hint });
}
