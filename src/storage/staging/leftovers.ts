// The staging folders that other jobs have, or have left.
import { RestitchError } from "../../errors.ts";
import type { Place } from "../place.ts";
import { DISPLACED, stageByRename } from "./by-rename.ts";
import { stageByUpload } from "./by-upload.ts";
import {
  isStagingName,
  parseStagingName,
  RECEIPTS_FOLDER,
  type StagedFiles,
  type StagingFolder,
  stagingName,
} from "./files.ts";
import { isInUse, namesIn } from "./owners.ts";
import { moveForgottenTracker } from "./tracker.ts";
import { LOCK } from "./upload-lock.ts";

export interface FoundFolder extends StagingFolder {
  /** The plan that it belongs to. */
  readonly key: string;
  /** Empty for a folder inside its target. */
  readonly targetName: string;
}

/** The key of a staging folder whose target is being removed. */
const REMOVAL = "removed";

/** The files of a staging folder. Other ranks write their share through this, given the owner's folder. */
export function stagedFiles(staging: StagingFolder): StagedFiles {
  const { uploads } = staging.target.storage;
  return uploads ? stageByUpload(staging, uploads) : stageByRename(staging);
}

/** Makes complete a target that a writer was in the middle of replacing, and says whether it is the new one. */
export async function recover(staging: StagingFolder): Promise<boolean> {
  const isPublished = await stagedFiles(staging).recover();
  if (isPublished) await moveForgottenTracker(staging);
  return isPublished;
}

export async function removeFolder(staging: StagingFolder): Promise<void> {
  await stagedFiles(staging).release();
  await staging.folder.remove();
}

/** A folder can allow writing and not listing; then nothing is found, so nothing is cleared and nothing lost. */
async function stagingFoldersIn(parent: Place): Promise<FoundFolder[]> {
  return [...(await parent.list().catch(() => []))].flatMap(([name, { kind }]) => {
    if (kind !== "folder" || !isStagingName(name)) return [];
    const { targetName, key } = parseStagingName(name);
    const target = targetName ? parent.child(targetName) : parent;
    return { target, folder: parent.child(name), kind, sync: true, key: key.split(".")[0], targetName };
  });
}

/** Those whose output is to become `target`: beside it, or inside it. */
export async function stagingFoldersOf(target: Place): Promise<FoundFolder[]> {
  return (await stagingFoldersAround(target)).filter((staging) => staging.target.path === target.path);
}

/** Those of a destination, and of its steps if it is a run folder. */
export async function stagingFoldersAround(destination: Place): Promise<FoundFolder[]> {
  const beside = (await stagingFoldersIn(destination.parent)).filter((it) => it.targetName === destination.name);
  return [...beside, ...(await stagingFoldersIn(destination))];
}

/** Whether it has finished files, with which a resumed run or the other ranks will go on. */
export async function hasReceipts({ folder, key }: FoundFolder): Promise<boolean> {
  return key !== REMOVAL && (await namesIn(folder.child(RECEIPTS_FOLDER))).length > 0;
}

/** A job that dies while it cleans up may leave receipts whose files are long in place. */
export async function isResumable(staging: FoundFolder): Promise<boolean> {
  return (await hasReceipts(staging)) && (await staging.folder.child("new").stat()) !== undefined;
}

export interface Clearing {
  /** The target that the caller is about to write. A failure to recover any other is not the caller's. */
  readonly target?: Place;
  /** The caller's own file among a folder's owners. A rank is run again only once it has died. */
  readonly ownerFile?: string;
  /** Whether unfinished work stays. By default, what has receipts does. */
  keep?(staging: FoundFolder): boolean | Promise<boolean>;
}

/** Recovers the targets of dead writers, and removes their folders. Gives the keys of those that had committed. */
export async function clear(found: readonly FoundFolder[], clearing: Clearing = {}): Promise<string[]> {
  const { target, ownerFile, keep = hasReceipts } = clearing;
  const committed: string[] = [];
  for (const staging of found) {
    let isRecovered = false;
    try {
      if (await isInUse(staging.folder, ownerFile)) continue;
      const isPublished = await recover(staging);
      isRecovered = true;
      if (isPublished) committed.push(staging.key);
      if (isPublished || !(await keep(staging))) await removeFolder(staging);
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      // What cannot be removed, or holds old files that have no place to go back to, stays and stops no job.
      if (!isRecovered && error.code !== "exists" && staging.target.path === target?.path) throw error;
    }
  }
  return committed;
}

/** Clears what dead writers left in `parent`, but for work that may yet be resumed. */
export async function clearLeftovers(parent: Place): Promise<void> {
  await clear(await stagingFoldersIn(parent));
}

/** Where a missing target is, if a writer moved it aside and did not get to put the new one in its place. */
export async function findDisplaced(target: Place): Promise<Place | undefined> {
  for (const { targetName, folder } of await stagingFoldersIn(target.parent)) {
    if (targetName === target.name && (await folder.child(DISPLACED).stat())) return folder.child(DISPLACED);
  }
  return undefined;
}

/** Removes a folder so that, whenever it is cut short, what is left never passes for complete and is cleared later. */
export async function removeAtomically(target: Place, indexes: readonly string[], sync = true): Promise<void> {
  const folder = target.parent.child(stagingName(target.name, REMOVAL));
  await stagedFiles({ target, folder, kind: "folder", sync }).withdraw(indexes);
  await folder.remove();
}

/** Finishes each `removeAtomically` in `parent` that was cut short, and touches no other work. */
export async function finishRemovals(parent: Place): Promise<void> {
  for (const staging of await stagingFoldersIn(parent)) {
    if (staging.key === LOCK) await clear([staging]);
    if (staging.key !== REMOVAL) continue;
    await stagedFiles(staging).recover();
    await staging.folder.remove();
  }
}
