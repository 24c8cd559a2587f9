import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";
import type { ByteSource } from "../tensor/source.ts";
import type { Iteration } from "./run-folder.ts";

export type Listing = ReadonlyMap<string, FileInfo>;

export interface ReadOptions {
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: Iteration;
  /** Show keys as they are stored, rather than the logical view. */
  raw?: boolean;
  /** Whether to check stored checksums. The default is true. */
  check?: boolean;
  /** Only weights are wanted, so optimizer state need not be understood. */
  weightsOnly?: boolean;
  /** Even so, optimizer state is wanted where only that shows which weights were trained. */
  needsTrained?: boolean;
}

/** A folder, and how to read it. */
export interface ListedFolder {
  readonly folder: Place;
  readonly listing: Listing;
  readonly options: ReadOptions;
}

/** `recognizes` must be cheap, and `read` should import what is heavy: every command loads every reader. */
export interface FolderReader {
  recognizes(listing: Listing): boolean;
  read(folder: Place, listing: Listing, options: ReadOptions): Promise<Snapshot>;
}

/** For a folder whose names only suggest a format. It is tried where no format recognizes the folder, or one inside it. */
export interface FallbackReader {
  recognizes(listing: Listing): boolean;
  /** Whether to try it even before looking at the folders inside. */
  isSure?(listing: Listing): boolean;
  /** Gives nothing if the files prove to be something else. */
  read(folder: Place, listing: Listing, options: ReadOptions): Promise<Snapshot | undefined>;
}

export interface FileReader {
  /** `head` is the file's first 64 bytes, or all of it. */
  recognizes(head: Buffer, name: string): boolean;
  read(bytes: ByteSource, options: ReadOptions, file: Place): Promise<Snapshot>;
}
