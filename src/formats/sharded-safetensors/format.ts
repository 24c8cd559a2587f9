import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError, withDetails } from "../../errors.ts";
import { entryAt } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import { isJsonObject, parseJsonObject } from "../../storage/json.ts";
import { isShape } from "../../tensor/box.ts";
import { assemble, type Placement } from "../../tensor/primitives.ts";
import type { Format } from "../format.ts";
import { SHARDING_KEY } from "../safetensors/format.ts";
import { readSafetensors } from "../safetensors/read.ts";

const SHARD_FILE = /^shard-(\d+)-.*\.safetensors$/;

/** What DCP's HuggingFaceStorageWriter leaves: each rank's pieces in safetensors files, with no index. */
export const shardedSafetensors = {
  name: "sharded-safetensors",
  folder: {
    recognizes: (listing) => [...listing.keys()].some((name) => SHARD_FILE.test(name)),
    async read(folder, listing) {
      const names = [...listing.keys()].filter((name) => SHARD_FILE.test(name));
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
          if (!parts.has(name)) parts.set(name, []);
          parts.get(name)?.push({ tensor, offset });
        }
      }
      const entries = Array.from(parts, ([name, placed]) => {
        const { dtype, shape } = placed[0].tensor;
        const extent = shape.map((_, axis) =>
          placed.reduce((end, { tensor, offset }) => Math.max(end, offset[axis] + tensor.shape[axis]), 0),
        );
        try {
          return entryAt([name], assemble(dtype, extent, placed));
        } catch (error) {
          throw withDetails(error, { tensor: name });
        }
      });
      const ranks = Math.max(...names.map((name) => Number(SHARD_FILE.exec(name)?.[1])));
      return {
        format: "dcp",
        origin: folder.path,
        entries,
        ranks,
        sideFiles: await openSideFiles(folder, listing, (name) => !SHARD_FILE.test(name) && !name.startsWith(".")),
        warnings: [
          `these files record no whole shapes: check that ${ranks} ranks saved them, since a missing last rank cannot be noticed`,
        ],
      };
    },
  },
} as const satisfies Format;
