import type { Format } from "../format.ts";
import { RANK_FILE } from "./files.ts";

/** A folder in which each FSDP rank saved its own state dicts, as verl does. */
export const perRankFsdp = {
  name: "fsdp",
  files: [RANK_FILE],
  folder: {
    recognizes: (listing) =>
      [...listing.keys()].some((name) => RANK_FILE.test(name) && !name.startsWith("extra_state")),
    read: async (folder, listing, options) => (await import("./read.ts")).readPerRank({ folder, listing, options }),
  },
} as const satisfies Format;
