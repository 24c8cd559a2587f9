import type { FolderReader } from "../reader.ts";

/** Matches the part, the number of ranks and the rank. */
export const RANK_FILE = /^(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt$/;

/** A folder in which each FSDP rank saved its own state dicts, as verl does. */
export const perRankReader: FolderReader = {
  recognizes: (listing) => [...listing.keys()].some((name) => RANK_FILE.test(name) && !name.startsWith("extra_state")),
  read: async (folder, listing, options) => (await import("./read.ts")).readPerRank({ folder, listing, options }),
};
