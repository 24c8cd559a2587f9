// Atomic output: build it out of sight, and show it in one step.
import { mapConcurrently } from "../concurrency.ts";
import { RestitchError } from "../errors.ts";
import type { Place } from "../storage/place.ts";
import type { ByteSink } from "../storage/storage.ts";
import { stageByRename } from "./staged/by-rename.ts";
import { stageByUpload } from "./staged/by-upload.ts";
import {
  isStagingName,
  parseStagingName,
  type Site,
  type StagedFile,
  type StagedFiles,
  stagingName,
} from "./staged/files.ts";
import { isInUse, Presence } from "./staged/owners.ts";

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

/**
 * Removes what dead writers left in `parent`, first making whole any target that one was in the middle of replacing.
 * The work of the plan whose key is `keep` stays.
 */
export async function clearLeftovers(parent: Place, onlyTarget?: string, keep?: string): Promise<void> {
  // A folder can allow writing and not listing. Then nothing is cleared, and nothing lost.
  for (const [name, { kind }] of await parent.list().catch(() => [])) {
    if (kind !== "folder" || !isStagingName(name)) continue;
    const { targetName, key } = parseStagingName(name);
    const folder = parent.child(name);
    if (targetName !== (onlyTarget ?? targetName) || (await isInUse(folder))) continue;
    const target = targetName ? parent.child(targetName) : parent;
    const files = stagedFiles({ target, folder, kind: "folder", sync: true });
    await files.mend();
    if (key === keep) continue;
    await files.release();
    await folder.remove();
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
    try {
      await staging.presence.start();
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

  /**
   * Puts `files` in the target's place; the last of them should be the one that makes it look whole. Then replaces
   * `tracker`, a small file that points at the target. `beforeRemoval` runs before the folder goes.
   */
  async commit(
    files: readonly StagedFile[],
    tracker?: { place: Place; text: string },
    beforeRemoval?: () => Promise<void>,
  ): Promise<void> {
    const { target, folder, sync } = this.site;
    await mapConcurrently(files, async ({ name, size }) => {
      if ((await this.files.sizeOf(name)) === size) return;
      throw new RestitchError("io", `${name} was removed or changed while it was being written`, { file: target.path });
    });
    const stagedTracker = folder.child("tracker");
    if (tracker) await stagedTracker.write(tracker.text, { sync });
    await this.files.publish(files);
    if (tracker) {
      await target.storage.rename(stagedTracker.path, tracker.place.path);
      if (sync) await target.storage.syncFolder(tracker.place.parent.path);
    }
    // The output is whole, so a failure to tidy up is no failure of the job. The next run clears what is left.
    await this.presence.pause().catch(() => {});
    await Promise.resolve(beforeRemoval?.())
      .then(() => folder.remove())
      .catch(() => {});
    await this.leave();
  }

  /** Leaves the target whole, and removes the rest. It does not throw, since another error is on its way. */
  async discard(): Promise<void> {
    await this.leave();
    try {
      await this.files.mend();
      await this.files.release();
      await this.site.folder.remove();
    } catch {
      // The next run clears what is left.
    }
  }

  /** Stops work, and keeps the files for other ranks or a later run. */
  async leave(): Promise<void> {
    await this.presence.stop().catch(() => {});
  }
}

async function isEmptyFolder(place: Place): Promise<boolean> {
  return (await place.stat())?.kind === "folder" && [...(await place.list()).keys()].every(isStagingName);
}
