import type { Place } from "../place.ts";
import type { ByteSink } from "../storage.ts";

export interface StagedFile {
  readonly name: string;
  readonly size: number;
}

/** Where an output is built, and what it will become. */
export interface StagingFolder {
  readonly target: Place;
  /** The hidden folder: beside the target, or inside it. */
  readonly folder: Place;
  /** A `file` target has one staged file, whose name does not matter. */
  readonly kind: "file" | "folder";
  readonly sync: boolean;
}

export interface PublishOptions {
  /** False where the caller found nothing at the target, so that anything there is another writer's. */
  readonly replace: boolean;
  /** The names that make a folder pass for a checkpoint. The old ones go first. */
  readonly indexes?: readonly string[];
}

/** Files that are written out of sight, by any number of processes, and then shown by one. */
export interface StagedFiles {
  create(file: StagedFile): Promise<ByteSink>;
  /** The size that a staged file has so far, if there is one. */
  sizeOf(name: string): Promise<number | undefined>;
  /** Makes the names of finished files as durable as their content. */
  flush(files: readonly StagedFile[]): Promise<void>;
  /** Puts the files in the target's place. The last should be the index. */
  publish(files: readonly StagedFile[], options?: PublishOptions): Promise<void>;
  /** Finishes or undoes a `publish` that was cut short, so that the target is complete. Says whether it is the new one. */
  recover(): Promise<boolean>;
  /** Takes the target away, `indexes` first. Whatever is left of it then goes with the hidden folder. */
  withdraw(indexes: readonly string[]): Promise<void>;
  /** Frees whatever the files hold outside the hidden folder. */
  release(): Promise<void>;
}

/** Written before the target is touched, so that another process can finish or undo the job. */
export const INTENT_FILE = "publishing.json";

export const RECEIPTS_FOLDER = "done";

const MARK = ".restitch-";

export async function syncFolders({ target, sync }: StagingFolder, ...folders: Place[]): Promise<void> {
  if (sync) for (const path of new Set(folders.map((each) => each.path))) await target.storage.syncFolder(path);
}

export function isStagingName(name: string): boolean {
  return name.startsWith(".") && name.includes(MARK);
}

/** With no target name, it is the name of a folder inside its target. */
export function stagingName(targetName: string, key: string): string {
  return `.${targetName}${MARK}${key}`;
}

export function parseStagingName(name: string): { targetName: string; key: string } {
  const at = name.lastIndexOf(MARK);
  return { targetName: name.slice(1, at), key: name.slice(at + MARK.length) };
}

export function isInside({ folder }: StagingFolder): boolean {
  return parseStagingName(folder.name).targetName === "";
}
