import { RestitchError } from "../errors.ts";
import type { Place } from "./place.ts";
import type { FileInfo, Storage } from "./storage.ts";

/** A storage that is only read, and whose view of its files may be incomplete. */
export interface ReadOnlyStorage extends Storage {
  /** What the user should know of the answers that it has given so far. */
  readonly warnings: readonly string[];
}

/** What to look for in a folder that cannot be listed. */
export interface UsualNames {
  /** Any of these shows that the folder is there. */
  readonly marks: readonly string[];
  readonly others: readonly string[];
  /** The folder beside it that a file points at, as a tracker does. */
  folderNamedBy?(file: Place): Promise<string | undefined>;
}

export function warningsOf(storage: Storage | ReadOnlyStorage): readonly string[] {
  return "warnings" in storage ? storage.warnings : [];
}

export async function assertNotReadOnly({ storage, path }: Place): Promise<void> {
  if (storage.create === refuse) await refuse(path);
}

function refuse(file: string): Promise<never> {
  const hint = "Write to a local folder, and upload that";
  return Promise.reject(new RestitchError("unsupported", "this kind of storage can only be read", { file, hint }));
}

/** Files that are known in advance, by their paths below `root`. Folders are where those paths lead. */
export function listedFiles(
  root: string,
  files: ReadonlyMap<string, { size: number; version?: string }>,
  commonVersion?: string,
): Pick<Storage, "stat" | "list"> {
  const byPath = new Map<string, FileInfo>();
  for (const [name, { size, version = commonVersion }] of files)
    byPath.set(`${root}/${name}`, { kind: "file", size, version });
  const folder: FileInfo = { kind: "folder", size: 0, version: commonVersion };
  const list = async (path: string): Promise<Map<string, FileInfo>> => {
    const found = new Map<string, FileInfo>();
    for (const [file, info] of `${path}/`.startsWith(`${root}/`) ? byPath : []) {
      if (!file.startsWith(`${path}/`)) continue;
      const [name, deeper] = file.slice(path.length + 1).split("/");
      found.set(name, deeper === undefined ? info : folder);
    }
    return found;
  };
  return {
    list,
    stat: async (path) => byPath.get(path) ?? (path === root || (await list(path)).size > 0 ? folder : undefined),
  };
}

/** The methods of a storage that cannot be written. */
export const READ_ONLY: Pick<Storage, "create" | "rename" | "remove" | "syncFolder"> = {
  create: refuse,
  rename: refuse,
  remove: refuse,
  syncFolder: refuse,
};
