// Staging on a file system: write in the hidden folder, sync, and rename. The folder holds
//
//     new              the files, while they are written
//     publishing.json  their sizes and times, by which they are known wherever a crash leaves them
//     ready            the files, once all are whole; after a swap, what they replaced
//     old              what they replace, where names cannot be swapped
import { mapConcurrently } from "../../concurrency.ts";
import { localStorage } from "../local.ts";
import type { Place } from "../place.ts";
import { INTENT_FILE, isInside, type StagedFiles, type StagingFolder, syncFolders } from "./files.ts";
import { readJson } from "./owners.ts";

interface Stamp {
  /** Empty where the target is one file. */
  readonly name: string;
  readonly size?: number;
  readonly version?: string;
}

interface Intent {
  readonly version: 1;
  readonly files: readonly Stamp[];
}

export const DISPLACED = "old";

const within = (root: Place, name: string): Place => (name === "" ? root : root.child(name));
const topOf = ({ name }: Stamp): string => name.split("/")[0];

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

  const fill = async (files: readonly Stamp[]): Promise<void> => {
    const names = [...new Set(files.map(topOf))];
    for (const name of names) {
      if (name === names.at(-1)) await syncFolders(staging, target);
      await move(ready.child(name), target.child(name));
    }
  };

  /** Takes back what a `fill` that did not reach its last file has moved. */
  const unfill = async (files: readonly Stamp[]): Promise<void> => {
    const names = [...new Set(files.map(topOf))];
    if (!(await ready.child(names[names.length - 1]).stat())) return;
    for (const name of names) {
      const own = files.filter((file) => topOf(file) === name);
      if (await holds(target, own)) await move(target.child(name), ready.child(name));
    }
    await syncFolders(staging, ready, target);
  };

  const replace = async (): Promise<void> => {
    if (kind === "folder" && (await target.stat())) {
      if (storage === localStorage && (await localStorage.exchange(ready.path, target.path))) return;
      // A folder cannot be renamed over another. If we die between the two steps, `recover` undoes the first.
      await move(target, old);
    }
    await move(ready, target);
  };

  return {
    create: ({ name, size }) => storage.create(within(content, nameOf(name)).path, size, { sync }),

    sizeOf: async (name) => (await within(content, nameOf(name)).stat())?.size,

    flush,

    async publish(staged) {
      await flush(staged);
      const files = await mapConcurrently(staged, async (file): Promise<Stamp> => {
        const name = nameOf(file.name);
        return { name, size: file.size, version: (await within(content, name).stat())?.version };
      });
      await intentFile.write(JSON.stringify({ version: 1, files } satisfies Intent), { sync });
      // Under a name of its own, so that a resumed run cannot take what a swap leaves there for its work.
      await move(content, ready);
      await syncFolders(staging, folder, folder.parent);
      await (isInside(staging) ? fill(files) : replace());
      await syncFolders(staging, folder.parent);
    },

    async recover() {
      if ((await old.stat()) && (await ready.stat()) && !(await target.stat())) await move(old, target);
      const files = (await readJson<Intent>(intentFile))?.files;
      if (files && isInside(staging)) await unfill(files);
      // Whichever way it went, that must last before the other copy is removed.
      await syncFolders(staging, folder.parent);
      if (files) {
        const [isShown, isStaged] = [await holds(target, files), await holds(ready, files)];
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
