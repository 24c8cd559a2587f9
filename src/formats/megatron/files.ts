import type { FolderReader } from "../reader.ts";

export const METADATA_FILE = "metadata.json";
/** The SHA-256 of each other file, if Megatron was asked for it. */
export const MANIFEST_FILE = "integrity.json";
export const COMMON_FILE = "common.pt";
export const MODEL_FILE = "model_optim_rng.pt";
export const RANK_FOLDER = /^mp_rank_\d{2,}(_\d{3,}){0,2}$/;

/** NeMo 2 keeps one of these in `weights/`. */
export const megatronReader: FolderReader = {
  recognizes: (listing) => listing.has(METADATA_FILE) && (listing.has(".metadata") || listing.has(COMMON_FILE)),
  read: async (...input) => (await import("./read-dist.ts")).readTorchDist(...input),
};

export const megatronTorchReader: FolderReader = {
  recognizes: (listing) => [...listing].some(([name, { kind }]) => kind === "folder" && RANK_FOLDER.test(name)),
  read: async (...input) => (await import("./read-ranks.ts")).readRankFolders(...input),
};
