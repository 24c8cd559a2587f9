// Finds the tag folder of a DeepSpeed save, from that folder or from the one above it.

import { RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { withSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import type { Place } from "../../storage/place.ts";
import { huggingFaceReader } from "../huggingface/reader.ts";
import type { FolderReader, Listing, ReadOptions } from "../reader.ts";
import { LATEST, LATEST_UNIVERSAL, STATES_FILE, stepOfTag } from "./files.ts";

/** What transformers' Trainer keeps beside the tag folder. */
const TRAINER_FILE = /^(trainer_state\.json|training_args\.bin|scheduler\.pt|rng_state(_\d+)?\.pth)$/;

const isSideFile = (name: string): boolean => isModelFile(name) || TRAINER_FILE.test(name);
const isTagFolder = (listing: Listing): boolean => [...listing.keys()].some((name) => STATES_FILE.test(name));
const trackersIn = (listing: Listing): string[] =>
  [LATEST, LATEST_UNIVERSAL].filter((name) => listing.get(name)?.kind === "file");
const foldersIn = (listing: Listing): string[] =>
  [...listing.keys()].filter((name) => listing.get(name)?.kind === "folder" && !name.startsWith("."));

export const deepSpeedReader: FolderReader = {
  recognizes(listing) {
    const folders = foldersIn(listing);
    if (isTagFolder(listing) || folders.some((name) => stepOfTag(name) !== undefined)) return true;
    // People delete a Trainer's tag folder to save space. The model beside it is then the checkpoint.
    return trackersIn(listing).length > 0 && folders.length > 0 && !huggingFaceReader.recognizes(listing);
  },

  async read(folder, listing, options) {
    if (isTagFolder(listing)) {
      const snapshot = await readTag(folder, listing, options);
      const above = await folder.parent.list().catch((): Listing => new Map());
      return trackersIn(above).length > 0 ? withSideFiles(snapshot, folder.parent, above, isSideFile) : snapshot;
    }
    const tag = folder.child(await chooseTag(folder, listing, options));
    return withSideFiles(await readTag(tag, await tag.list(), options), folder, listing, isSideFile);
  },
};

async function readTag(folder: Place, listing: Listing, options: ReadOptions): Promise<Snapshot> {
  if (!isTagFolder(listing)) {
    const hint = "If it is a checkpoint of another kind, give that folder itself";
    throw new RestitchError("not-found", "it holds none of DeepSpeed's files", { file: folder.path, hint });
  }
  const { readDeepSpeed } = await import("./read.ts");
  const snapshot = await readDeepSpeed({ folder, listing, options });
  return withSideFiles({ ...snapshot, iteration: stepOfTag(folder.name) }, folder, listing, isSideFile);
}

async function chooseTag(run: Place, listing: Listing, { iteration }: ReadOptions): Promise<string> {
  const folders = foldersIn(listing);
  const hint = `It has ${folders.slice(-8).join(", ")}: give one of those folders`;
  if (iteration !== undefined) {
    const tag = folders.find((name) => stepOfTag(name) === iteration);
    if (tag === undefined) throw new RestitchError("not-found", `it has no iteration ${iteration}`, { hint });
    return tag;
  }
  const trackers = trackersIn(listing);
  const named = await Promise.all(trackers.map(async (name) => (await run.child(name).readText()).trim()));
  // A run that went on from a Universal Checkpoint has both trackers.
  const tags = (trackers.length > 0 ? named : folders.filter((name) => stepOfTag(name) !== undefined))
    .filter((tag) => folders.includes(tag))
    .sort((a, b) => (stepOfTag(b) ?? Number.NaN) - (stepOfTag(a) ?? Number.NaN) || 0);
  if (tags.length === 1 || (tags.length > 1 && trackers.length > 0)) return tags[0];
  const reason =
    trackers.length > 0
      ? `its file ${trackers[0]} names ${JSON.stringify(named[0].slice(0, 80))}, which is not there`
      : `it holds several steps, and no file ${LATEST} to choose one`;
  throw new RestitchError("not-found", reason, { hint });
}
