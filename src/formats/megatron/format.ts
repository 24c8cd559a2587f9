import type { Format } from "../format.ts";
import { COMMON_FILE, METADATA_FILE, RANK_FOLDER } from "./files.ts";

const TARGET = {
  options: ["tp", "pp", "vpp", "ep", "dp", "spec", "config"],
  naming: "megatron",
  hasMasters: true,
  needs: ["args"],
} as const;

/** `torch_dist`. NeMo 2 keeps one of these in `weights/`. */
export const megatron = {
  name: "megatron",
  files: [/^(common\.pt|metadata\.json|integrity\.json)$/],
  indexes: [METADATA_FILE],
  folder: {
    recognizes: (listing) => listing.has(METADATA_FILE) && (listing.has(".metadata") || listing.has(COMMON_FILE)),
    read: async (...input) => ({
      ...(await (await import("./read-dist.ts")).readTorchDist(...input)),
      naming: "megatron",
    }),
  },
  target: { ...TARGET, load: async () => (await import("./write-dist.ts")).writeMegatron },
} as const satisfies Format;

/** A folder of `torch.save` files for each model-parallel rank. */
export const megatronTorch = {
  name: "megatron-torch",
  files: [/^mp_rank_[\d_]+$/],
  folder: {
    recognizes: (listing) => [...listing].some(([name, { kind }]) => kind === "folder" && RANK_FOLDER.test(name)),
    read: async (...input) => ({
      ...(await (await import("./read-ranks.ts")).readRankFolders(...input)),
      naming: "megatron",
    }),
  },
  target: { ...TARGET, load: async () => (await import("./write-ranks.ts")).writeMegatronTorch },
} as const satisfies Format;
