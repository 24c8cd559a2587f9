import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";
import { filesUnder } from "../storage/walk.ts";
import type { ByteSource } from "../tensor/source.ts";
import type { Snapshot } from "./snapshot.ts";

/** The folder that each side file was found in, where the files that it names are looked for. */
export const sideFileFolders = new WeakMap<ByteSource, Place>();

/** The subfolders that are part of a model, each with the files beside it of which one must be there to show that. */
const MODEL_SUBFOLDERS: readonly [RegExp, string[]?][] = [
  [/^additional_chat_templates$/],
  // A processor's further tokenizers.
  [/^\w+_tokenizer$/, ["processor_config.json", "preprocessor_config.json"]],
  // The modules of a sentence-transformers model, such as `1_Pooling`.
  [/^\d+_\w+$/, ["modules.json"]],
];

/** `beside` holds the names in the model's folder. */
export function isModelSubfolder(name: string, beside: { has(name: string): boolean }): boolean {
  return MODEL_SUBFOLDERS.some(
    ([pattern, marks]) => pattern.test(name) && (marks?.some((it) => beside.has(it)) ?? true),
  );
}

/**
 * Opens the files in `folder` and in a model's subfolders that `wanted` picks by their paths, and all those directly in
 * `subfolders`.
 */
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
    if (info.kind === "folder" && isModelSubfolder(name, listing)) {
      for (const [inner, file] of await filesUnder(place))
        if (wanted(`${name}/${inner}`)) files.set(`${name}/${inner}`, await openSideFile(place.child(inner), file));
    }
    if (info.kind !== "folder" || !subfolders.includes(name)) continue;
    for (const [inner, bytes] of await openSideFiles(place, await place.list(), () => true))
      files.set(`${name}/${inner}`, bytes);
  }
  return files;
}

/** The same for a folder that need not be there. */
export async function sideFilesIn(folder: Place, wanted: (name: string) => boolean): Promise<Map<string, ByteSource>> {
  return openSideFiles(folder, await folder.listIfFolder(), wanted);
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
