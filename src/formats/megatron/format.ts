import { RestitchError } from "../../errors.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import type { Place } from "../../storage/place.ts";
import { dcp } from "../dcp/format.ts";
import { checkSavePlans, INDEX_FILE } from "../dcp/index-file.ts";
import type { Format } from "../format.ts";
import type { FolderReader, Listing, ReadOptions } from "../reader.ts";
import {
  COMMON_FILE,
  COMMON_OBJECT,
  MANIFEST_FILE,
  METADATA_FILE,
  RANK_FOLDER,
  VERL_CONFIG_FILE,
  VERL_FOLDER,
} from "./files.ts";

const TARGET = {
  options: ["tp", "pp", "vpp", "pipelineLayout", "ep", "dp", "spec", "config"],
  naming: "megatron",
  hasMasters: true,
  needs: ["args"],
} as const;

/** `others` are folders that hold more of the same step. */
async function readStep(folder: Place, listing: Listing, options: ReadOptions, others?: Place[]): Promise<Snapshot> {
  if (!listing.has(METADATA_FILE)) return readPlainDcp(folder, listing, options);
  const { readTorchDist } = await import("./read-dist.ts");
  const evidence: Snapshot["evidence"] = {
    index: INDEX_FILE,
    checkIndex: () => Promise.all([folder, ...(others ?? [])].map((it) => checkSavePlans(it.child(INDEX_FILE)))),
    manifest: listing.has(MANIFEST_FILE) ? MANIFEST_FILE : undefined,
    readStored: async () => (await readTorchDist(folder, listing, { ...options, raw: true }, others)).entries,
  };
  return { ...(await readTorchDist(folder, listing, options, others)), naming: "megatron", evidence };
}

/** Only the state that its ranks share tells a step of Megatron-FSDP, or an unfinished step, from any other DCP. */
const readPlainDcp: FolderReader["read"] = async (folder, listing, options) => {
  const snapshot = await dcp.folder.read(folder, listing, options);
  const isMegatron = listing.has(COMMON_FILE) || snapshot.entries.some(({ name }) => name === COMMON_OBJECT);
  if (options.raw) return snapshot;
  if (!isMegatron) {
    const has = (pattern: RegExp): boolean => snapshot.entries.some(({ name }) => pattern.test(name));
    if (!has(/^checkpoint_version$/) || !has(/^model\d*\.module\./)) return snapshot;
    return (await (await import("./read-fsdp.ts")).readFsdpDtensor(snapshot, folder, listing, options)) ?? snapshot;
  }
  throw new RestitchError("damaged", "the file is missing, and Megatron loads no step without it", {
    file: folder.child(METADATA_FILE).path,
    hint: "It is written last, so the save did not finish, or a copy left it out. It is the same in every step of a run",
  });
};

/** `torch_dist`. NeMo 2 keeps one of these in `weights/`. */
export const megatron = {
  name: "megatron",
  loadsAtAnyLayout: true,
  files: [/^(common\.pt|metadata\.json|integrity\.json|run_config\.yaml|train_state\.pt)$/],
  indexes: [METADATA_FILE],
  folder: {
    recognizes: (listing) => listing.has(INDEX_FILE) || (listing.has(METADATA_FILE) && listing.has(COMMON_FILE)),
    read: readStep,
  },
  target: { ...TARGET, load: async () => (await import("./write-dist.ts")).writeMegatron },
} as const satisfies Format;

/** An actor or a critic of verl's Megatron backend. */
export const verlMegatron = {
  name: "verl-megatron",
  folder: {
    recognizes: (listing) =>
      listing.has(VERL_CONFIG_FILE)
        ? listing.has(VERL_FOLDER) || listing.has("model")
        : listing.has(VERL_FOLDER) && listing.has("huggingface"),
    read: async (...input) => (await import("./verl.ts")).readVerlActor(...input, readStep),
  },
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
