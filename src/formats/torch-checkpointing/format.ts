import type { Format } from "../format.ts";
import { ITEM_FILE, METADATA_FILE } from "./files.ts";

/** Matches the folder of a rank's file, where that is one level down. */
const RANK_SAFETENSORS = /(?:_\d+|(rank_?\d+)\/[^/]+)\.safetensors$/;

/** PyTorch's torch-checkpointing: a file for each item of each rank. Users name their own files like these too. */
export const torchCheckpointing = {
  name: "torch-checkpointing",
  fallback: {
    recognizes: (listing) =>
      [...listing.keys()].some((name) => name === METADATA_FILE || (ITEM_FILE.test(name) && !name.endsWith(".json"))),
    isSure: (listing) => listing.has(METADATA_FILE),
    read: async (folder, listing, options) => (await import("./read.ts")).readItems({ folder, listing, options }),
  },
  async wholeOf(file) {
    const match = RANK_SAFETENSORS.exec(file.path);
    if (!match) return undefined;
    const folder = match[1] ? file.parent.parent : file.parent;
    const name = match[1] ? `${file.parent.name}/${file.name}` : file.name;
    return (await (await import("./metadata.ts")).listsShardsIn(folder, name)) ? folder : undefined;
  },
} as const satisfies Format;
