import type { Format } from "../format.ts";

/** NeMo 1's `.nemo` file: a tar archive of a config, a tokenizer and the weights. */
export const nemoArchive = {
  name: "nemo",
  file: {
    recognizes: (_head, name) => name.endsWith(".nemo"),
    read: async (...input) => (await import("./read.ts")).readArchive(...input),
  },
} as const satisfies Format;
