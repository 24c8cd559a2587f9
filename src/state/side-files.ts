import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";
import type { ByteSource } from "../tensor/source.ts";
import type { Snapshot } from "./snapshot.ts";

/** The folder that each side file was found in, where the files that it names are looked for. */
export const sideFileFolders = new WeakMap<ByteSource, Place>();

/** Opens the files directly in `folder` that `wanted` picks, and those directly in its `subfolders`. */
export async function openSideFiles(
  folder: Place,
  listing: ReadonlyMap<string, FileInfo>,
  wanted: (name: string) => boolean,
  subfolders: readonly string[] = [],
): Promise<Map<string, ByteSource>> {
  const files = new Map<string, ByteSource>();
  for (const [name, info] of listing) {
    const place = folder.child(name);
    if (info.kind === "file" && wanted(name)) files.set(name, await openSideFile(place, info));
    if (info.kind !== "folder" || !subfolders.includes(name)) continue;
    for (const [inner, bytes] of await openSideFiles(place, await place.list(), () => true))
      files.set(`${name}/${inner}`, bytes);
  }
  return files;
}

/** Adds those that `snapshot` lacks. A config and a tokenizer in the folder above belong to a checkpoint too. */
export async function withSideFiles(snapshot: Snapshot, ...which: Parameters<typeof openSideFiles>): Promise<Snapshot> {
  return { ...snapshot, sideFiles: new Map([...(await openSideFiles(...which)), ...snapshot.sideFiles]) };
}

export async function openSideFile(file: Place, info: FileInfo): Promise<ByteSource> {
  const bytes = await file.openAsIs(info);
  sideFileFolders.set(bytes, file.parent);
  return bytes;
}
