import { RestitchError } from "../errors.ts";
import type { Place } from "./place.ts";
import type { Storage } from "./storage.ts";

/** A storage that is only read, and whose view of its files may be incomplete. */
export interface ReadOnlyStorage extends Storage {
  /** What the user should know of the answers that it has given so far. */
  readonly warnings: readonly string[];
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

/** The methods of a storage that cannot be written. */
export const READ_ONLY: Pick<Storage, "create" | "rename" | "remove" | "syncFolder"> = {
  create: refuse,
  rename: refuse,
  remove: refuse,
  syncFolder: refuse,
};
