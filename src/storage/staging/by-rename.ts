// Staging on a file system: write in the hidden folder, sync, and rename. The folder holds
//
//     new              the files, while they are written
//     publishing.json  their sizes and times, by which they are known wherever a crash leaves them
//     ready            the files, once all are complete; after a swap, what they replaced
//     old              what they replace, where names cannot be swapped or the target folder itself must stay
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { copyAccess } from "../access.ts";
import { localStorage } from "../local.ts";
import type { Place } from "../place.ts";
import { filesUnder } from "../walk.ts";
import { INTENT_FILE, isInside, isStagingName, type StagedFiles, type StagingFolder, syncFolders } from "./files.ts";
import { namesIn, readJson } from "./owners.ts";

interface Stamp {
  /** Empty where the target is one file. */
  readonly name: string;
  readonly size?: number;
  readonly version?: string;
}

interface Intent {
  readonly version: 1;
  readonly files: readonly Stamp[];
  /** Where the target folder stays: the names that are moved out of it, its index first. */
  readonly replaced?: readonly string[];
}

export const DISPLACED = "old";

const within = (root: Place, name: string): Place => (name === "" ? root : root.child(name));
const topOf = ({ name }: Stamp): string => name.split("/")[0];
const topsOf = (files: readonly Stamp[]): string[] => [...new Set(files.map(topOf).reverse())].reverse();
const visibleIn = async (folder: Place): Promise<string[]> =>
  (await namesIn(folder)).filter((name) => !isStagingName(name));

async function holds(root: Place, files: readonly Stamp[]): Promise<boolean> {
  const found = await mapConcurrently(files, ({ name }) => within(root, name).stat());
  return files.every(({ size, version }, at) => found[at] && found[at].size === size && found[at].version === version);
}

export function stageByRename(staging: StagingFolder): StagedFiles {
  const { target, folder, kind, sync } = staging;
  const { storage } = target;
  const [content, intentFile, ready, old] = ["new", INTENT_FILE, "ready", DISPLACED].map((name) => folder.child(name));
  const nameOf = (name: string): string => (kind === "file" ? "" : name);
  const move = (from: Place, to: Place): Promise<void> => storage.rename(from.path, to.path);
  const foldersAbove = (name: string): Place[] => {
    const parts = name.split("/").slice(0, -1);
    return [content, ...parts.map((_, index) => content.child(parts.slice(0, index + 1).join("/")))];
  };

  const flush: StagedFiles["flush"] = (files) =>
    syncFolders(staging, ...(kind === "folder" ? files.flatMap(({ name }) => foldersAbove(name)) : []));

  /** The index is moved on its own, so that not even a power cut leaves it without its data. */
  const moveEach = async (from: Place, to: Place, names: readonly string[], index: "first" | "last"): Promise<void> => {
    const flushMoves = (): Promise<void> => syncFolders(staging, to, ...names.map((name) => to.child(name).parent));
    for (const [at, name] of names.entries()) {
      if (at === (index === "first" ? 1 : names.length - 1)) await flushMoves();
      await move(from.child(name), to.child(name));
    }
    if (names.length > 0) await flushMoves();
  };

  const replaceContent = async ({ files, replaced = [] }: Intent): Promise<void> => {
    if (replaced.length > 0) {
      await makeFolder(old);
      await syncFolders(staging, folder);
    }
    await moveEach(target, old, replaced, "first");
    await moveEach(ready, target, topsOf(files), "last");
  };

  const replaceTarget = async (replace: boolean): Promise<void> => {
    if (replace && kind === "folder" && (await target.stat())) {
      if (storage === localStorage && (await localStorage.exchange(ready.path, target.path))) return;
      // A folder cannot be renamed over another. If we die between the two steps, `recover` undoes the first.
      await move(target, old);
    }
    await move(ready, target);
  };

  /** Takes back the new files that had reached the target. A bucket mount moves even a folder file by file. */
  const takeBack = async ({ files, replaced }: Intent): Promise<void> => {
    for (const name of topsOf(files)) {
      const own = files.filter((file) => topOf(file) === name);
      const isOld = replaced?.includes(name) && !(await old.child(name).stat());
      if (isOld || !(await holds(target, own))) continue;
      await ready.child(name).remove();
      await move(target.child(name), ready.child(name));
    }
    await syncFolders(staging, ready);
  };

  /** Puts back what was moved aside, or throws if something else has taken its place. */
  const restore = async (replaced: readonly string[] | undefined): Promise<void> => {
    if (!(await target.stat())) return move(old, target);
    const [aside, left] = await Promise.all([old, target].map((place) => filesUnder(place, isStagingName)));
    const began = (await intentFile.stat())?.modified ?? Number.POSITIVE_INFINITY;
    for (const [name, { size, version, modified = 0 }] of left) {
      const copy = aside.get(name);
      if (copy ? copy.size === size && copy.version === version : modified <= began) continue;
      const reason = `it was written while what it held before lay in ${old.path}`;
      throw new RestitchError("exists", reason, { file: target.path });
    }
    // A bucket mount copies and then deletes each file, so even one folder may be split between the two places.
    const order = (name: string): number => replaced?.indexOf(topOf({ name })) ?? 0;
    const names = [...aside.keys()].filter((name) => !left.has(name)).sort((a, b) => order(b) - order(a));
    for (const name of names) await makeFolder(target.child(name).parent);
    await moveEach(old, target, names, "last");
  };

  return {
    create: ({ name, size }) => storage.create(within(content, nameOf(name)).path, size, { sync }),

    sizeOf: async (name) => (await within(content, nameOf(name)).stat())?.size,

    flush,

    async publish(staged, { replace, indexes = [] } = { replace: true }) {
      if (replace) copyAccess(target, content);
      await flush(staged);
      const files = await mapConcurrently(staged, async (file): Promise<Stamp> => {
        const name = nameOf(file.name);
        return { name, size: file.size, version: (await within(content, name).stat())?.version };
      });
      const replaced = isInside(staging) && replace ? await visibleIn(target) : undefined;
      replaced?.sort((a, b) => Number(indexes.includes(b)) - Number(indexes.includes(a)));
      const intent: Intent = { version: 1, files, replaced };
      await intentFile.write(JSON.stringify(intent), { sync });
      // Under a name of its own, so that a resumed run cannot take what a swap leaves there for its work.
      await move(content, ready);
      await syncFolders(staging, folder, folder.parent);
      if (isInside(staging)) return replaceContent(intent);
      await replaceTarget(replace);
      await syncFolders(staging, folder.parent);
    },

    async recover() {
      const intent = await readJson<Intent>(intentFile);
      const files = intent?.files;
      const isShown = files !== undefined && (await holds(target, files));
      // The new output leaves `ready` last of all, so until then the old one is the one that counts.
      const last = isInside(staging) ? files && ready.child(topsOf(files).at(-1) as string) : ready;
      const isUnfinished = !isShown && (await last?.stat()) !== undefined;
      if (isUnfinished && intent && kind === "folder" && (isInside(staging) || (await old.stat())))
        await takeBack(intent);
      if (isUnfinished && (await old.stat())) await restore(intent?.replaced);
      // Whichever way it went, that must last before the other copy is removed.
      await syncFolders(staging, folder.parent);
      if (files) {
        const isStaged = await holds(ready, files);
        if (isShown && !isStaged) return true;
        if (isStaged && !isShown) await move(ready, content);
      }
      for (const remains of [ready, old, intentFile]) await remains.remove();
      return false;
    },

    async withdraw() {
      // One rename needs no room, so it works on a full disk.
      await folder.remove();
      await move(target, folder);
      await syncFolders(staging, folder.parent);
    },

    release: async () => {},
  };
}

/** A storage makes folders only for a file. */
async function makeFolder(folder: Place): Promise<void> {
  if (await folder.stat()) return;
  const file = folder.child(".restitch-folder");
  await file.write("", { sync: false });
  await file.remove();
}

/** Refusals of a file system that is a view of an object store. gcsfuse gives `EMFILE` for a folder's rename. */
const NOT_OFFERED = ["EPERM", "ENOSYS", "ENOTSUP", "EOPNOTSUPP", "EXDEV", "EINVAL", "EBADF", "EMFILE"];

/** Tries what staging needs of a file system, so that one that lacks it is refused before the work and not after. */
export async function probe({ target, folder, kind }: StagingFolder, name: string): Promise<void> {
  const [before, after] = [folder.child(`${name}.tmp`), folder.child(`${name}.moved.tmp`)];
  try {
    await after.remove();
    await (kind === "file" ? before : before.child("probe")).write("probe", { sync: false });
    await target.storage.rename(before.path, after.path);
    await after.remove();
  } catch (error) {
    const { code = "" } = ((error as Error).cause ?? {}) as NodeJS.ErrnoException;
    if (!NOT_OFFERED.includes(code)) throw error;
    const reason = `its file system does not let a ${kind} be written in place and renamed (${code}), as a bucket mount does not`;
    const hint = "Write to the bucket's s3:// address, or to a local disk";
    throw new RestitchError("unsupported", reason, { file: target.path, hint, cause: error });
  }
}
