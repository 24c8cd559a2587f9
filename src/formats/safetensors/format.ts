import { entryAt } from "../../state/entry.ts";
import type { Format } from "../format.ts";
import { CHECKSUMS_KEY } from "./checksums.ts";
import { readSafetensors, startsAsSafetensors } from "./read.ts";

/** Where DCP's HuggingFaceStorageWriter notes, in a header, the place of each of a rank's shards. */
export const SHARDING_KEY = "DCP_SHARDING_INFO";

export const safetensors = {
  name: "safetensors",
  files: [/\.safetensors$/],
  file: {
    recognizes: startsAsSafetensors,
    async read(bytes, { check }) {
      const { tensors, metadata } = await readSafetensors(bytes, 0, { check });
      const entries = Array.from(tensors, ([name, tensor]) => entryAt([name], tensor));
      const warnings = metadata.has(SHARDING_KEY)
        ? ["this file holds one rank's shards, not whole tensors: its folder holds those"]
        : [];
      const notes = new Map([...metadata].filter(([key]) => key !== CHECKSUMS_KEY && key !== SHARDING_KEY));
      return { format: "safetensors", origin: bytes.name, entries, sideFiles: new Map(), notes, warnings };
    },
  },
  target: {
    extensions: [".safetensors"],
    options: ["names"],
    keepsNotes: true,
    load: async () => (await import("./target.ts")).writeSafetensors,
  },
} as const satisfies Format;
