// Atomic output: write beside the target, sync, and rename.
import { hostname } from "node:os";
import { RestitchError } from "../errors.ts";
import type { Place } from "../storage/place.ts";
import type { ByteSink } from "../storage/storage.ts";

/** Who is writing in a staging folder. */
interface Owner {
  readonly version: 1;
  readonly host: string;
  readonly pid: number;
  readonly token: string;
  /** When it last showed that it is alive, in milliseconds since 1970. */
  readonly time: number;
}

const [OWNER, NEW, OLD] = ["owner.json", "new", "old"];
const MARK = ".restitch-";
const HEARTBEAT_MS = 30_000;
/** An owner on another machine counts as dead after this long without a heartbeat. */
const DEAD_AFTER_MS = 900_000;

const ownTokens = new Set<string>();

export interface StagedFile {
  readonly name: string;
  readonly size: number;
}

export interface StagingOptions {
  /** A `file` target has one staged file, with the empty name. */
  readonly kind: "file" | "folder";
  /** The plan's fingerprint. */
  readonly key: string;
  readonly sync: boolean;
}

export function isStagingName(name: string): boolean {
  return name.startsWith(".") && name.includes(MARK);
}

async function isAlive(folder: Place): Promise<boolean> {
  let owner: Owner;
  try {
    owner = JSON.parse(await folder.child(OWNER).readText());
  } catch {
    return false;
  }
  if (Date.now() - owner.time > DEAD_AFTER_MS) return false;
  if (owner.host !== hostname()) return true;
  if (owner.pid === process.pid) return ownTokens.has(owner.token);
  try {
    return process.kill(owner.pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "EPERM";
  }
}

/** Removes what dead writers left in `parent`, first putting back any target that one was in the middle of replacing. */
export async function clearLeftovers(parent: Place, targetName?: string): Promise<void> {
  if ((await parent.stat())?.kind !== "folder") return;
  // A folder can allow writing and not listing. Then nothing is cleared, and nothing lost.
  for (const [name, { kind }] of await parent.list().catch(() => [])) {
    const replaced = name.slice(1, name.lastIndexOf(MARK));
    if (kind !== "folder" || !isStagingName(name) || replaced !== (targetName ?? replaced)) continue;
    const folder = parent.child(name);
    if (!(await isAlive(folder))) await dismantle(folder, replaced ? parent.child(replaced) : undefined);
  }
}

async function dismantle(folder: Place, target: Place | undefined): Promise<void> {
  const old = folder.child(OLD);
  if (target && (await old.stat()) && !(await target.stat())) await folder.storage.rename(old.path, target.path);
  await folder.remove();
}

/** A hidden folder in which an output is built. Until `commit`, the target stays as it was. */
export class Staging {
  /** Where the staged files are. Other ranks may write there too. */
  readonly content: Place;
  readonly #target: Place;
  readonly #folder: Place;
  readonly #options: StagingOptions;
  /** An empty folder is filled rather than replaced, since it may be a mount point or someone's working folder. */
  readonly #fills: boolean;
  readonly #token = `${Date.now().toString(36)}${Math.random().toString(36).slice(2, 8)}`;
  #heartbeat: NodeJS.Timeout | undefined;
  #beating: Promise<void> = Promise.resolve();

  /** Call `clearLeftovers` first. */
  static async begin(target: Place, options: StagingOptions): Promise<Staging> {
    const isFolder = options.kind === "folder" && (await target.stat())?.kind === "folder";
    const fills = isFolder && [...(await target.list()).keys()].every(isStagingName);
    const named = (key: string): Place =>
      fills ? target.child(`.${MARK}${key}`) : target.parent.child(`.${target.name}${MARK}${key}`);
    // A live writer of the same plan keeps its folder.
    const taken = await named(options.key).stat();
    const staging = new Staging(
      target,
      named(taken ? `${options.key}-${process.pid}${Date.now()}` : options.key),
      options,
      fills,
    );
    ownTokens.add(staging.#token);
    try {
      await staging.#beat();
    } catch (error) {
      await staging.discard();
      throw error;
    }
    staging.#heartbeat = setInterval(() => {
      staging.#beating = staging.#beat().catch(() => {});
    }, HEARTBEAT_MS).unref();
    return staging;
  }

  private constructor(target: Place, folder: Place, options: StagingOptions, fills: boolean) {
    this.content = folder.child(NEW);
    this.#target = target;
    this.#folder = folder;
    this.#options = options;
    this.#fills = fills;
  }

  create({ name, size }: StagedFile): Promise<ByteSink> {
    return this.content.storage.create(this.#placeOf(name).path, size, this.#options);
  }

  /**
   * Puts `files` in the target's place; the last of them should be the one that makes it look whole. Then replaces
   * `tracker`, a small file that points at the target.
   */
  async commit(files: readonly StagedFile[], tracker?: { place: Place; text: string }): Promise<void> {
    const { storage } = this.#target;
    const { sync, kind } = this.#options;
    const syncFolders = async (...folders: Place[]): Promise<void> => {
      if (sync) for (const path of new Set(folders.map((folder) => folder.path))) await storage.syncFolder(path);
    };
    for (const { name, size } of files) {
      if ((await this.#placeOf(name).stat())?.size === size) continue;
      throw new RestitchError("io", "it was removed or changed while it was being written", {
        file: this.#placeOf(name).path,
      });
    }
    const stagedTracker = this.#folder.child("tracker");
    if (tracker) await stagedTracker.write(tracker.text, { sync });
    if (kind === "folder") await syncFolders(...files.flatMap(({ name }) => foldersAbove(this.content, name)));

    if (this.#fills) {
      const names = [...new Set(files.map(({ name }) => name.split("/")[0]))];
      for (const name of names) {
        if (name === names.at(-1)) await syncFolders(this.#target);
        await storage.rename(this.content.child(name).path, this.#target.child(name).path);
      }
    } else {
      // A folder cannot be renamed over another. If we die between the two steps, `clearLeftovers` undoes the first.
      if (kind === "folder" && (await this.#target.stat()))
        await storage.rename(this.#target.path, this.#folder.child(OLD).path);
      await storage.rename(this.content.path, this.#target.path);
    }
    await syncFolders(this.#folder.parent);
    if (tracker) {
      await storage.rename(stagedTracker.path, tracker.place.path);
      await syncFolders(tracker.place.parent);
    }
    await this.#end();
  }

  /** Leaves the target as it was. It does not throw, since it runs while another error is on its way. */
  async discard(): Promise<void> {
    await this.#end().catch(() => {});
  }

  async #end(): Promise<void> {
    clearInterval(this.#heartbeat);
    await this.#beating;
    ownTokens.delete(this.#token);
    await dismantle(this.#folder, this.#target);
  }

  #placeOf(name: string): Place {
    return this.#options.kind === "file" ? this.content : this.content.child(name);
  }

  async #beat(): Promise<void> {
    const owner: Owner = { version: 1, host: hostname(), pid: process.pid, token: this.#token, time: Date.now() };
    const draft = this.#folder.child(`${OWNER}.tmp`);
    await draft.write(JSON.stringify(owner), { sync: false });
    await draft.storage.rename(draft.path, this.#folder.child(OWNER).path);
  }
}

function foldersAbove(root: Place, name: string): Place[] {
  const parts = name.split("/").slice(0, -1);
  return [root, ...parts.map((_, index) => root.child(parts.slice(0, index + 1).join("/")))];
}
