import { entryAt } from "../../state/entry.ts";
import type { Format } from "../format.ts";
import { asOneRank } from "../missing-ranks.ts";
import { CHECKSUMS_KEY } from "./checksums.ts";
import { readSafetensors, startsAsSafetensors } from "./read.ts";

/** Where DCP's HuggingFaceStorageWriter notes, in a header, the place of each of a rank's shards. */
export const SHARDING_KEY = "DCP_SHARDING_INFO";
export const SHARD_FILE = /^shard-(\d+)-(.*\.safetensors)$/;

/** A save from one process notes offsets too, all of them 0. Only its file's name tells it from the first rank's. */
function holdsShards(name: string, sharding: string | undefined): boolean {
  return sharding !== undefined && (SHARD_FILE.test(name) || /"saved_offsets":\s*\[[^\]]*[1-9]/.test(sharding));
}

export const safetensors = {
  name: "safetensors",
  files: [/\.safetensors$/],
  file: {
    recognizes: startsAsSafetensors,
    async read(bytes, { check }, file) {
      const { tensors, metadata } = await readSafetensors(bytes, 0, { check });
      const entries = Array.from(tensors, ([name, tensor]) => entryAt([name], tensor));
      const notes = new Map([...metadata].filter(([key]) => key !== CHECKSUMS_KEY && key !== SHARDING_KEY));
      const snapshot = { format: "safetensors", origin: bytes.name, entries, sideFiles: new Map(), notes };
      if (!holdsShards(file.name, metadata.get(SHARDING_KEY))) return snapshot;
      return asOneRank(snapshot, "Give its folder, with the files of every rank");
    },
  },
  target: {
    extensions: [".safetensors"],
    options: ["names"],
    isPlainFile: true,
    keepsNotes: true,
    load: async () => (await import("./target.ts")).writeSafetensors,
  },
} as const satisfies Format;
