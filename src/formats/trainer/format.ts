// Under FSDP, transformers' Trainer and accelerate save the model and each optimizer apart: as a `torch.save` file each
// with FULL_STATE_DICT, and as a DCP folder each with SHARDED_STATE_DICT. Together they are one checkpoint.
import { type Entry, entryAt } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import type { Place } from "../../storage/place.ts";
import { readDcp } from "../dcp/read.ts";
import type { Format } from "../format.ts";
import { huggingFaceReader } from "../huggingface/reader.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";

const MODEL = /^pytorch_model_fsdp(_\d+)?(\.bin)?$/;
const OPTIMIZER = /^optimizer(?:\.bin|_(\d+)(?:\.bin)?)$/;

/** The model and the optimizers. A folder with several models is several checkpoints. */
function partsIn(listing: Listing): { model: string; optimizers: string[] } | undefined {
  const [model, ...others] = [...listing.keys()].filter((name) => MODEL.test(name));
  if (model === undefined || others.length > 0) return undefined;
  const isSavedAlike = (name: string): boolean => name.endsWith(".bin") === model.endsWith(".bin");
  const optimizers = [...listing.keys()].filter((name) => OPTIMIZER.test(name) && isSavedAlike(name));
  // Without an optimizer, other readers find the model, unless it is only in this file.
  const isOnlyHere = model.endsWith(".bin") && !huggingFaceReader.recognizes(listing);
  return optimizers.length > 0 || isOnlyHere ? { model, optimizers } : undefined;
}

export const trainerFsdp = {
  name: "trainer-fsdp",
  folder: {
    recognizes: (listing) => partsIn(listing) !== undefined,
    async read(folder, listing, options) {
      const { model, optimizers } = partsIn(listing) as { model: string; optimizers: string[] };
      const published = huggingFaceReader.recognizes(listing)
        ? await huggingFaceReader.read(folder, listing, options)
        : undefined;
      if (published && options.weightsOnly) return published;

      // The optimizer's state is under the names that the model had in memory, which a published copy may not have.
      const { entries, ranks } = await readPart(folder.child(model), options);
      // An export of the weights does not need the optimizer.
      const unlessNeeded = (error: unknown) => (options.weightsOnly ? [] : Promise.reject(error));
      const states = await Promise.all(
        optimizers.map((name) => readOptimizer(folder.child(name), options).catch(unlessNeeded)),
      );
      const files = published?.sideFiles ?? (await openSideFiles(folder, listing, (name) => !name.startsWith(".")));
      const readStored = async (): Promise<readonly Entry[]> => published?.entries ?? [];
      return {
        format: "trainer-fsdp",
        origin: folder.path,
        entries: [...entries, ...states.flat()],
        ranks,
        sideFiles: new Map([...files].filter(([name]) => name !== model && !optimizers.includes(name))),
        evidence: published && { readStored },
      };
    },
  },
} as const satisfies Format;

async function readPart(part: Place, { check }: ReadOptions): Promise<Pick<Snapshot, "entries" | "ranks">> {
  if (!part.name.endsWith(".bin")) return readDcp(part, await part.list(), { check });
  return { entries: flatten(await readTorchFile(await part.open(), { check })) };
}

/** The first is under `optimizer`, as a DCP folder has it, and any other under its own name. */
async function readOptimizer(part: Place, options: ReadOptions): Promise<Entry[]> {
  const index = Number(OPTIMIZER.exec(part.name)?.[1] ?? 0);
  const container = index === 0 ? "optimizer" : `optimizer_${index}`;
  return (await readPart(part, options)).entries.map((entry) => ({
    ...entry,
    ...entryAt([container, ...entry.path.slice(entry.path[0] === "optimizer" ? 1 : 0)], entry.value),
  }));
}
