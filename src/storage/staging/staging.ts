// Atomic output: build it out of sight, and show it in one step.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { assertUnprotected, isFixed, restrictLike } from "../access.ts";
import type { Place } from "../place.ts";
import type { ByteSink } from "../storage.ts";
import { probe } from "./by-rename.ts";
import {
  INTENT_FILE,
  isStagingName,
  type PublishOptions,
  RECEIPTS_FOLDER,
  type StagedFile,
  type StagedFiles,
  type StagingFolder,
  stagingName,
  syncFolders,
} from "./files.ts";
import {
  clear,
  hasReceipts,
  recover,
  removeFolder,
  stagedFiles,
  stagingFoldersAround,
  stagingFoldersOf,
} from "./leftovers.ts";
import { Heartbeat, liveOwners, namesIn, PATIENCE_MS } from "./owners.ts";
import { moveTracker, stageTracker, type Tracker } from "./tracker.ts";

export { clearLeftovers, findDisplaced, finishRemovals, removeAtomically } from "./leftovers.ts";
export { isStagingName, type StagedFile, stagedFiles };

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
  /** For a rank or a resumed run, which otherwise spares the finished files of another plan. */
  readonly restart?: boolean;
}

/** Two jobs that stepped back for each other should not meet again. */
const backOff = (): Promise<void> => sleep(10 + 40 * Math.random());

/** A hidden folder in which an output is built. Until `commit`, the target stays as it was. */
export class Staging implements StagingFolder {
  readonly target: Place;
  readonly folder: Place;
  readonly kind: StagingFolder["kind"];
  readonly sync: boolean;
  readonly files: StagedFiles;
  readonly heartbeat: Heartbeat;
  readonly #isStep: boolean;
  #hasTurn = false;

  /** Clears what dead jobs left for `target`, except the work that this one goes on with. */
  static async begin(target: Place, options: StagingOptions): Promise<Staging> {
    const { kind, key, rank, resume, restart } = options;
    const goesOn = resume || rank !== undefined;
    const found = await stagingFoldersOf(target);
    const earlier = goesOn ? found.find((staging) => staging.key === key) : undefined;
    const others = found.filter((staging) => staging !== earlier);
    await clear(others, { target, keep: goesOn && !restart ? hasReceipts : () => false });

    const inside = kind === "folder" && (await mustStay(target));
    // Only ranks share a folder.
    const name = rank === undefined ? `${key}.${randomBytes(4).toString("hex")}` : key;
    const folder =
      earlier?.folder ??
      (inside ? target.child(stagingName("", name)) : target.parent.child(stagingName(target.name, name)));
    const staging = new Staging(target, folder, options);
    try {
      await staging.#enter();
      if (earlier && rank === undefined) await staging.#assertAlone();
      return staging;
    } catch (error) {
      await (earlier || rank !== undefined ? staging.leave() : staging.discard());
      throw error;
    }
  }

  private constructor(target: Place, folder: Place, { kind, sync, rank }: StagingOptions) {
    [this.target, this.folder, this.kind, this.sync] = [target, folder, kind === "file" ? kind : "folder", sync];
    this.#isStep = kind === "step";
    this.files = stagedFiles(this);
    this.heartbeat = new Heartbeat(folder, rank);
  }

  async #enter(): Promise<void> {
    const made = await missingFolders(this.folder.parent);
    if (!this.target.storage.uploads) await probe(this, `probe-${this.heartbeat.file.name}`);
    await this.heartbeat.start();
    restrictLike(this.folder, this.target);
    await syncFolders(this, ...made.map(({ parent }) => parent));
  }

  /** Of two jobs that resume the same work at once, one goes on. */
  async #assertAlone(): Promise<void> {
    const isShared = async (): Promise<boolean> => (await liveOwners(this.folder, this.heartbeat.file.name)).length > 0;
    while (await isShared()) {
      await this.heartbeat.pause();
      await backOff();
      if (await isShared()) throw stillRunning(this.target);
      await this.heartbeat.start();
    }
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
   * Waits until no other job is committing to the target or its run folder, and keeps them waiting until this one ends.
   * What the caller then finds there is what `commit` will replace. Each job announces itself before it looks for
   * others, so two cannot miss each other. Staging by upload has a lock of its own.
   */
  async takeTurn(signal?: AbortSignal): Promise<void> {
    const destination = this.#isStep ? this.target.parent : this.target;
    while (!this.#hasTurn && !destination.storage.uploads) {
      await this.heartbeat.announce(true);
      const others = (await stagingFoldersAround(destination)).filter(({ folder }) => folder.path !== this.folder.path);
      // Another user's folder may be closed to this one.
      const owners = await mapConcurrently(others, ({ folder }) =>
        liveOwners(folder, undefined, PATIENCE_MS).catch(() => []),
      );
      this.#hasTurn = !owners.flat().some(({ commits }) => commits);
      if (this.#hasTurn) {
        // A job may have died in the middle of its commit since this one began.
        const intents = others.map(({ folder }) => folder.child(INTENT_FILE));
        const isCommitting = await mapConcurrently(intents, (intent) => intent.stat().catch(() => {}));
        const interrupted = others.filter((_, index) => isCommitting[index]);
        return void (await clear(interrupted, { target: this.target }));
      }
      await this.heartbeat.announce(false);
      await backOff();
      signal?.throwIfAborted();
    }
  }

  /** Puts `files` in the target's place, and then replaces `tracker`. The last file should be the index. */
  async commit(files: readonly StagedFile[], tracker?: Tracker, options?: PublishOptions): Promise<void> {
    await this.takeTurn();
    const missing = await this.firstMissing(files);
    if (missing) {
      const reason = `${missing.name} was removed or changed while it was being written`;
      throw new RestitchError("io", reason, { file: this.target.path });
    }
    assertUnprotected(this.target);
    const move = tracker && (await stageTracker(this, tracker));
    try {
      await this.files.publish(files, options);
      if (move) await moveTracker(this, move);
    } catch (error) {
      await recover(this).catch(() => {});
      throw error;
    }
    // The output is complete, so a failure to clean up is no failure of the job. The next run clears what is left.
    await this.#cleanUp().catch(() => {});
    await this.leave();
  }

  /**
   * The receipts go first, so that a late rank cannot find all ranks finished and nobody committing. The heartbeat goes
   * last, so that no other job takes the rest for that of a killed one.
   */
  async #cleanUp(): Promise<void> {
    await this.folder.child(RECEIPTS_FOLDER).remove();
    const rest = (await namesIn(this.folder)).filter((name) => !name.startsWith(this.heartbeat.file.name));
    rest.sort((a, b) => Number(a === INTENT_FILE) - Number(b === INTENT_FILE));
    for (const name of rest) await this.folder.child(name).remove();
    await this.heartbeat.pause();
    await this.folder.remove();
  }

  /** Leaves the target complete, and removes the rest. It does not throw, since another error is on its way. */
  async discard(): Promise<void> {
    try {
      // An output that is in place despite the error may not be durable, so what it replaced stays until the next run.
      const isPublished = await recover(this);
      await this.leave();
      if (!isPublished) await removeFolder(this);
    } catch {
      // The next run clears what is left.
      await this.leave();
    }
  }

  /** Stops work, and keeps the files for other ranks or a later run. */
  async leave(): Promise<void> {
    await this.heartbeat.stop().catch(() => {});
  }
}

export function stillRunning(target: Place): RestitchError {
  const hint = "Wait for it to end, or stop it";
  return new RestitchError("exists", "another job is still writing it", { file: target.path, hint });
}

async function missingFolders(place: Place): Promise<Place[]> {
  const isThere = place.storage.uploads || place.parent.path === place.path || (await place.stat());
  return isThere ? [] : [place, ...(await missingFolders(place.parent))];
}

/**
 * Whether files are moved into a folder, rather than the folder replaced. An empty one may be someone's working folder.
 * In an object store, permissions often end at the target's prefix.
 */
async function mustStay(folder: Place): Promise<boolean> {
  if (folder.storage.uploads || isFixed(folder)) return true;
  return (await folder.isFolder()) && (await namesIn(folder)).every(isStagingName);
}
