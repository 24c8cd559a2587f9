// Atomic output: build it out of sight, and show it in one step.
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import type { Place } from "../place.ts";
import type { ByteSink } from "../storage.ts";
import { DISPLACED, stageByRename } from "./by-rename.ts";
import { stageByUpload } from "./by-upload.ts";
import {
  isStagingName,
  parseStagingName,
  type StagedFile,
  type StagedFiles,
  type StagingFolder,
  stagingName,
  syncFolders,
} from "./files.ts";
import { Heartbeat, isInUse } from "./owners.ts";
import { moveForgottenTracker, moveTracker, stageTracker, type Tracker } from "./tracker.ts";

export { isStagingName, type StagedFile };

export interface StagingOptions {
  /** A `step` is a folder in a run folder. */
  readonly kind: StagingFolder["kind"] | "step";
  readonly sync: boolean;
  /** The plan's fingerprint. */
  readonly key: string;
  /** Set by each of the ranks that share one plan's folder. */
  readonly rank?: number;
  /** Go on in the folder that a dead run of this plan left. */
  readonly resume?: boolean;
}

/** The files of a staging folder. Other ranks write their share through this, given the owner's folder. */
export function stagedFiles(staging: StagingFolder): StagedFiles {
  const { uploads } = staging.target.storage;
  return uploads ? stageByUpload(staging, uploads) : stageByRename(staging);
}

/** The key of a hidden folder whose target is being removed. */
const REMOVAL = "removed";

/** Makes whole a target that a writer was in the middle of replacing, and says whether it is the new one. */
async function recover(staging: StagingFolder): Promise<boolean> {
  const isPublished = await stagedFiles(staging).recover();
  if (isPublished) await moveForgottenTracker(staging);
  return isPublished;
}

async function removeFolder(staging: StagingFolder): Promise<void> {
  await stagedFiles(staging).release();
  await staging.folder.remove();
}

/** The hidden folders in `parent`. One can allow writing and not listing; then nothing is cleared, and nothing lost. */
async function stagingFoldersIn(parent: Place): Promise<(StagingFolder & { key: string; targetName: string })[]> {
  return [...(await parent.list().catch(() => []))].flatMap(([name, { kind }]) => {
    if (kind !== "folder" || !isStagingName(name)) return [];
    const { targetName, key } = parseStagingName(name);
    const target = targetName ? parent.child(targetName) : parent;
    return { target, folder: parent.child(name), kind, sync: true, key, targetName };
  });
}

/** The caller's own plan. */
export interface OwnWork {
  readonly key: string;
  readonly rank?: number;
  /** Whether what an earlier run of it left unfinished stays. */
  keep(staged: StagedFiles): boolean | Promise<boolean>;
}

export interface Clearing {
  /** Clear only what was meant for this name. */
  readonly targetName?: string;
  readonly own?: OwnWork;
}

/**
 * Removes what dead writers left in `parent`, first making each one's target whole. Says whether a run of the caller's
 * own plan had put its output in place.
 */
export async function clearLeftovers(parent: Place, { targetName, own }: Clearing = {}): Promise<boolean> {
  let isDone = false;
  for (const staging of await stagingFoldersIn(parent)) {
    const same = staging.key === own?.key ? own : undefined;
    if (staging.targetName !== (targetName ?? staging.targetName) || (await isInUse(staging.folder, same?.rank)))
      continue;
    const isPublished = await recover(staging);
    if (same && isPublished) isDone = true;
    if (isPublished || !(await same?.keep(stagedFiles(staging)))) await removeFolder(staging);
  }
  return isDone;
}

/** Whether a plan other than `key` has unfinished work for `target`. */
export async function hasOtherPlan(target: Place, key: string): Promise<boolean> {
  const found = [...(await stagingFoldersIn(target.parent)), ...(await stagingFoldersIn(target))];
  return found.some((staging) => staging.target.path === target.path && staging.key !== key && staging.key !== REMOVAL);
}

/** Where a missing target is, if a writer moved it aside and did not get to put the new one in its place. */
export async function findDisplaced(target: Place): Promise<Place | undefined> {
  for (const { targetName, folder } of await stagingFoldersIn(target.parent)) {
    if (targetName === target.name && (await folder.child(DISPLACED).stat())) return folder.child(DISPLACED);
  }
  return undefined;
}

/** Removes a folder so that, whenever it is cut short, what is left never passes for whole and is cleared later. */
export async function removeAtomically(target: Place, sync = true): Promise<void> {
  const folder = target.parent.child(stagingName(target.name, REMOVAL));
  await stagedFiles({ target, folder, kind: "folder", sync }).withdraw();
  await folder.remove();
}

/** Finishes each `removeAtomically` in `parent` that was cut short, and touches no other work. */
export async function finishRemovals(parent: Place): Promise<void> {
  for (const staging of await stagingFoldersIn(parent)) {
    if (staging.key !== REMOVAL) continue;
    await recover(staging);
    await staging.folder.remove();
  }
}

/** A hidden folder in which an output is built. Until `commit`, the target stays as it was. */
export class Staging implements StagingFolder {
  readonly target: Place;
  readonly folder: Place;
  readonly kind: StagingFolder["kind"];
  readonly sync: boolean;
  readonly files: StagedFiles;
  readonly heartbeat: Heartbeat;

  /** Call `clearLeftovers` first. */
  static async begin(target: Place, { kind, sync, key, rank, resume }: StagingOptions): Promise<Staging> {
    // An empty folder is filled rather than replaced, since it may be a mount point or someone's working folder.
    // In an object store, permissions often end at the target's prefix.
    const inside = kind === "folder" && (target.storage.uploads !== undefined || (await isEmptyFolder(target)));
    const named = (name: string): Place =>
      inside ? target.child(stagingName("", name)) : target.parent.child(stagingName(target.name, name));
    let folder = named(key);
    if (rank === undefined && (resume ? await isInUse(folder) : await folder.stat())) {
      if (resume)
        throw new RestitchError("exists", "the same conversion still seems to be running", { file: target.path });
      folder = named(`${key}-${process.pid}${Date.now()}`);
    }
    const staging = new Staging({ target, folder, kind: kind === "file" ? kind : "folder", sync }, rank);
    const made = await missingFolders(folder.parent);
    try {
      await staging.heartbeat.start();
      await syncFolders(staging, ...made.map(({ parent }) => parent));
    } catch (error) {
      await (rank === undefined && !resume ? staging.discard() : staging.leave());
      throw error;
    }
    return staging;
  }

  private constructor({ target, folder, kind, sync }: StagingFolder, rank: number | undefined) {
    [this.target, this.folder, this.kind, this.sync] = [target, folder, kind, sync];
    this.files = stagedFiles(this);
    this.heartbeat = new Heartbeat(folder, rank);
  }

  create(file: StagedFile): Promise<ByteSink> {
    return this.files.create(file);
  }

  /** The first of `files` that is not there at its full size. */
  async firstMissing(files: readonly StagedFile[]): Promise<StagedFile | undefined> {
    const sizes = await mapConcurrently(files, ({ name }) => this.files.sizeOf(name));
    return files.find(({ size }, index) => sizes[index] !== size);
  }

  /**
   * Puts `files` in the target's place; the last of them should be the one that makes it look whole. Then replaces
   * `tracker`. `beforeRemoval` runs before the folder goes.
   */
  async commit(files: readonly StagedFile[], tracker?: Tracker, beforeRemoval?: () => Promise<void>): Promise<void> {
    const missing = await this.firstMissing(files);
    if (missing) {
      const reason = `${missing.name} was removed or changed while it was being written`;
      throw new RestitchError("io", reason, { file: this.target.path });
    }
    if (tracker) await stageTracker(this, tracker);
    try {
      await this.files.publish(files);
      if (tracker) await moveTracker(this, tracker.name);
    } catch (error) {
      await recover(this).catch(() => {});
      throw error;
    }
    // The output is whole, so a failure to tidy up is no failure of the job. The next run clears what is left.
    await this.heartbeat.pause().catch(() => {});
    await Promise.resolve(beforeRemoval?.())
      .then(() => this.folder.remove())
      .catch(() => {});
    await this.leave();
  }

  /** Leaves the target whole, and removes the rest. It does not throw, since another error is on its way. */
  async discard(): Promise<void> {
    await this.leave();
    try {
      // An output that is in place despite the error may not be durable, so what it replaced stays until the next run.
      if (!(await recover(this))) await removeFolder(this);
    } catch {
      // The next run clears what is left.
    }
  }

  /** Stops work, and keeps the files for other ranks or a later run. */
  async leave(): Promise<void> {
    await this.heartbeat.stop().catch(() => {});
  }
}

async function missingFolders(place: Place): Promise<Place[]> {
  const isThere = place.storage.uploads || place.parent.path === place.path || (await place.stat());
  return isThere ? [] : [place, ...(await missingFolders(place.parent))];
}

async function isEmptyFolder(place: Place): Promise<boolean> {
  return (await place.stat())?.kind === "folder" && [...(await place.list()).keys()].every(isStagingName);
}
