import { type ReadOptions, readBuffer } from "../engine/read.ts";
import { readConfig, statedTie } from "../models/model-files.ts";
import { AliasMap } from "../state/aliases.ts";
import type { TensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { sameShape, wholeBox } from "../tensor/box.ts";
import { slice } from "../tensor/primitives.ts";

const EMBEDDING = /(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?|shared)\.weight$/;
const HEAD = /(^|\.)(lm_head|embed_out|output|output_layer|proj_out)\.weight$/;

/** The number of elements in `weights`, with tied ones counted once, as `model.parameters()` does. */
export async function countParameters(
  weights: readonly TensorEntry[],
  { sideFiles }: Snapshot,
  reading: ReadOptions,
): Promise<number> {
  const seen = new AliasMap<true>();
  const distinct = new Set(weights.filter(({ value }) => !seen.get(value) && seen.add(value, true)));

  // Most formats store a copy under each name of a tie. Untied matrices differ in their first row already.
  const [embeddings, heads] = [EMBEDDING, HEAD].map((pattern) =>
    [...distinct].filter(({ name, value }) => pattern.test(name) && value.shape.length === 2 && value.count > 0),
  );
  const firstRow = async ({ name, value }: TensorEntry): Promise<Buffer> =>
    Buffer.from(await readBuffer(name, slice(value, wholeBox([1, value.shape[1]])), reading));
  const isCopy = async (entry: TensorEntry, owner: TensorEntry): Promise<boolean> => {
    if (!sameShape(entry.value.shape, owner.value.shape)) return false;
    if (statedTie(await readConfig(sideFiles)) === false) return false;
    return (await firstRow(entry)).equals(await firstRow(owner));
  };
  for (const head of heads) {
    // A summary can do without this; a job that needs these tensors will report their damage.
    for (const embedding of embeddings) if (await isCopy(head, embedding).catch(() => false)) distinct.delete(head);
  }
  return [...distinct].reduce((sum, { value }) => sum + value.count, 0);
}
