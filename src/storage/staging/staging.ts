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
  type Site,
  type StagedFile,
  type StagedFiles,
  stagingName,
  syncFolders,
} from "./files.ts";
import { isInUse, Presence } from "./owners.ts";
import { moveForgottenTracker, moveTracker, stageTracker, type Tracker } from "./tracker.ts";

export { isStagingName, type StagedFile };

export interface StagingOptions {
  /** A `step` is a folder in a run folder. */
  readonly kind: Site["kind"] | "step";
  readonly sync: boolean;
  /** The plan's fingerprint. */
  readonly key: string;
  /** Set by each of the ranks that share one plan's folder. */
  readonly rank?: number;
  /** Go on in the folder that a dead run of this plan left. */
  readonly resume?: boolean;
}

/** The files of a staging folder. Other ranks write their share through this, given the owner's `site`. */
export function stagedFiles(site: Site): StagedFiles {
  const { uploads } = site.target.storage;
  return uploads ? stageByUpload(site, uploads) : stageByRename(site);
}

/** The key of a hidden folder whose target is being removed. */
const REMOVAL = "removed";

/** Makes whole a target that a writer was in the middle of replacing, and says whether it is the new one. */
async function mend(site: Site): Promise<boolean> {
  const isPublished = await stagedFiles(site).mend();
  if (isPublished) await moveForgottenTracker(site);
  return isPublished;
}

async function removeFolder(site: Site): Promise<void> {
  await stagedFiles(site).release();
  await site.folder.remove();
}

/** The hidden folders in `parent`. One can allow writing and not listing; then nothing is cleared, and nothing lost. */
async function sitesIn(parent: Place): Promise<(Site & { key: string; targetName: string })[]> {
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
  for (const site of await sitesIn(parent)) {
    const same = site.key === own?.key ? own : undefined;
    if (site.targetName !== (targetName ?? site.targetName) || (await isInUse(site.folder, same?.rank))) continue;
    const isPublished = await mend(site);
    if (same && isPublished) isDone = true;
    if (isPublished || !(await same?.keep(stagedFiles(site)))) await removeFolder(site);
  }
  return isDone;
}

/** Whether a plan other than `key` has unfinished work for `target`. */
export async function hasOtherPlan(target: Place, key: string): Promise<boolean> {
  const sites = [...(await sitesIn(target.parent)), ...(await sitesIn(target))];
  return sites.some((site) => site.target.path === target.path && site.key !== key && site.key !== REMOVAL);
}

/** Where a missing target is, if a writer moved it aside and did not get to put the new one in its place. */
export async function findDisplaced(target: Place): Promise<Place | undefined> {
  for (const { targetName, folder } of await sitesIn(target.parent)) {
    if (targetName === target.name && (await folder.child(DISPLACED).stat())) return folder.child(DISPLACED);
  }
  return undefined;
}

/** Removes a folder so that, whenever it is cut short, what is left never passes for whole and is cleared later. */
export async function removeWhole(target: Place, sync = true): Promise<void> {
  const folder = target.parent.child(stagingName(target.name, REMOVAL));
  await stagedFiles({ target, folder, kind: "folder", sync }).withdraw();
  await folder.remove();
}

/** Finishes each `removeWhole` in `parent` that was cut short, and touches no other work. */
export async function finishRemovals(parent: Place): Promise<void> {
  for (const site of await sitesIn(parent)) {
    if (site.key !== REMOVAL) continue;
    await mend(site);
    await site.folder.remove();
  }
}

/** A hidden folder in which an output is built. Until `commit`, the target stays as it was. */
export class Staging {
  readonly site: Site;
  readonly files: StagedFiles;
  readonly presence: Presence;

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
      await staging.presence.start();
      await syncFolders(staging.site, ...made.map(({ parent }) => parent));
    } catch (error) {
      await (rank === undefined && !resume ? staging.discard() : staging.leave());
      throw error;
    }
    return staging;
  }

  private constructor(site: Site, rank: number | undefined) {
    this.site = site;
    this.files = stagedFiles(site);
    this.presence = new Presence(site.folder, rank);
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
    const { site } = this;
    const missing = await this.firstMissing(files);
    if (missing) {
      const reason = `${missing.name} was removed or changed while it was being written`;
      throw new RestitchError("io", reason, { file: site.target.path });
    }
    if (tracker) await stageTracker(site, tracker);
    try {
      await this.files.publish(files);
      if (tracker) await moveTracker(site, tracker.name);
    } catch (error) {
      await mend(site).catch(() => {});
      throw error;
    }
    // The output is whole, so a failure to tidy up is no failure of the job. The next run clears what is left.
    await this.presence.pause().catch(() => {});
    await Promise.resolve(beforeRemoval?.())
      .then(() => site.folder.remove())
      .catch(() => {});
    await this.leave();
  }

  /** Leaves the target whole, and removes the rest. It does not throw, since another error is on its way. */
  async discard(): Promise<void> {
    await this.leave();
    try {
      // An output that is in place despite the error may not be durable, so what it replaced stays until the next run.
      if (!(await mend(this.site))) await removeFolder(this.site);
    } catch {
      // The next run clears what is left.
    }
  }

  /** Stops work, and keeps the files for other ranks or a later run. */
  async leave(): Promise<void> {
    await this.presence.stop().catch(() => {});
  }
}

async function missingFolders(place: Place): Promise<Place[]> {
  const isThere = place.storage.uploads || place.parent.path === place.path || (await place.stat());
  return isThere ? [] : [place, ...(await missingFolders(place.parent))];
}

async function isEmptyFolder(place: Place): Promise<boolean> {
  return (await place.stat())?.kind === "folder" && [...(await place.list()).keys()].every(isStagingName);
}
