import { getOrInsert } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { entryAt } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import { isJsonObject, parseJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { isShape } from "../../tensor/box.ts";
import { assemble, type Placement } from "../../tensor/primitives.ts";
import type { Format } from "../format.ts";
import { missingRanks } from "../missing-ranks.ts";
import { SHARD_FILE, SHARDING_KEY } from "../safetensors/format.ts";
import { readSafetensors } from "../safetensors/read.ts";

/** What DCP's HuggingFaceStorageWriter leaves: each rank's pieces in safetensors files, with no index. */
export const shardedSafetensors = {
  name: "sharded-safetensors",
  folder: {
    recognizes: (listing) => [...listing.keys()].some((name) => SHARD_FILE.test(name)),
    async read(folder, listing) {
      const names = [...listing.keys()].filter((name) => SHARD_FILE.test(name));
      const ranks = Math.max(...names.map((name) => Number(SHARD_FILE.exec(name)?.[1])));
      const parts = new Map<string, Placement[]>();
      const images = await mapConcurrently(names, async (name) =>
        readSafetensors(await folder.child(name).open(listing.get(name))),
      );
      for (const [index, { tensors, metadata }] of images.entries()) {
        const file = folder.child(names[index]).path;
        const sharding = parseJsonObject(metadata.get(SHARDING_KEY) ?? "{}", file);
        for (const [name, tensor] of tensors) {
          const offset = isJsonObject(sharding[name]) ? sharding[name].saved_offsets : undefined;
          if (!isShape(offset))
            throw new RestitchError("damaged", `${SHARDING_KEY} does not place it`, { file, tensor: name });
          getOrInsert(parts, name, () => []).push({ tensor, offset });
        }
      }
      assertNoFileMissing(folder, names, ranks);
      const entries = Array.from(parts, ([name, placed]) => {
        const { dtype, shape } = placed[0].tensor;
        const extent = shape.map((_, axis) =>
          placed.reduce((end, { tensor, offset }) => Math.max(end, offset[axis] + tensor.shape[axis]), 0),
        );
        return errorsAbout({ tensor: name }, () => entryAt([name], assemble(dtype, extent, placed)));
      });
      return {
        format: "dcp",
        origin: folder.path,
        entries,
        ranks,
        sideFiles: await openSideFiles(folder, listing, (name) => !SHARD_FILE.test(name) && !name.startsWith(".")),
        mayLackLastRanks: ![...parts.values()].some((placed) => provesRankCount(placed, ranks)),
      };
    },
  },
} as const satisfies Format;

/** A file that several ranks wrote holds sharded tensors, and so every rank writes it. */
function assertNoFileMissing(folder: Place, names: readonly string[], ranks: number): void {
  const padded = (number: number): string => String(number).padStart(5, "0");
  const count = Number(/-of-(\d+)\./.exec(names[0])?.[1] ?? 0);
  const missing: string[] = [];
  for (let part = 1; part <= Math.min(count, names.length + 1); part++) {
    const ending = `model-${padded(part)}-of-${padded(count)}.safetensors`;
    const found = names.filter((name) => name.endsWith(ending));
    const last = `shard-${padded(ranks)}-${ending}`;
    if ((found.length !== 1 || ranks === 2) && !found.includes(last)) missing.push(last);
  }
  if (missing.length > 0) throw missingRanks(folder, missing, () => undefined);
}

/** Whether the last rank's shard is the remainder, and one more rank would have made all shards shorter. */
function provesRankCount(placed: readonly Placement[], ranks: number): boolean {
  return placed[0].tensor.shape.some((_, axis) => {
    const shards = placed.toSorted((a, b) => a.offset[axis] - b.offset[axis]);
    const [first, last] = [shards[0], shards[shards.length - 1]].map(({ tensor }) => tensor.shape[axis]);
    return shards.length === ranks && last < first && Math.ceil((first * (ranks - 1) + last) / (ranks + 1)) < first;
  });
}
