import { RestitchError } from "../errors.ts";
import type { ByteReader, FileAddress, MemoryAddress } from "../tensor/source.ts";

/** A file or a folder, as a storage describes it. */
export interface FileInfo {
  readonly kind: "file" | "folder";
  /** Its length in bytes; 0 for a folder. */
  readonly size: number;
  /** Changes when the content does, as an ETag does. It is only ever compared for equality. */
  readonly version?: string;
  /** When a file was last written, in milliseconds since the epoch. Absent where the storage does not say. */
  readonly modified?: number;
}

/** A new file that any thread can write, at any position. */
export interface DirectSink {
  readonly address: FileAddress | MemoryAddress;
  /** Called once every byte is written. */
  finish(): Promise<void>;
  /** Called instead of `finish` when the job fails. */
  abort(): Promise<void>;
}

/** A new file that is written in numbered parts, with no seek. */
export interface PartSink {
  /** Every part but the last has at least this many bytes. */
  readonly partSize: number;
  /**
   * Takes part `index`, counting from 0. Calls may overlap. They come in order, except that a part holding a
   * checksum of later ones comes last. `bytes` is reused once the promise settles.
   */
  write(index: number, bytes: Uint8Array): Promise<void>;
  /** Called once every part is written. */
  finish(): Promise<void>;
  /** Called instead of `finish` when the job fails. */
  abort(): Promise<void>;
}

/** A file that is being written. */
export type ByteSink = DirectSink | PartSink;

/** How a file is created. */
export interface CreateOptions {
  /** Make the content durable before `finish` resolves. */
  readonly sync: boolean;
  /** Fail with the code `exists` if the file is there already. */
  readonly exclusive?: boolean;
}

/** An upload that stays invisible until it is completed. */
export interface HeldUpload extends Pick<PartSink, "partSize" | "write"> {
  /** Text by which any process can complete or abort the upload, as it now stands. */
  ticket(): string;
}

/** The store has dropped an upload, whose file must be sent again. */
export class UploadLost extends RestitchError {
  constructor(file: string, cause?: unknown) {
    const reason = "its upload was aborted, has expired, or conflicted with another request";
    super("io", reason, { file, hint: "Run the job again", cause });
  }
}

/** How an object store, which cannot rename a folder, keeps files out of sight until all are written. */
export interface Uploads {
  /** Starts an upload of `size` bytes that will appear at `path`. */
  begin(path: string, size: number): Promise<HeldUpload>;
  /** Makes it appear; with `exclusive`, only if nothing else is there. Doing so twice is no error. */
  complete(path: string, ticket: string, options: { exclusive: boolean }): Promise<void>;
  /** Whether the file at `path` is this upload. */
  isComplete(path: string, ticket: string): Promise<boolean>;
  /** Whether it can still be completed. A bucket's lifecycle rule aborts old uploads. */
  isPending(path: string, ticket: string): Promise<boolean>;
  /** Frees it. One that is complete or gone is no error. */
  abort(path: string, ticket: string): Promise<void>;
}

/** Somewhere that files are kept. Paths are joined with `/`. */
export interface Storage {
  /** Describes a path, or gives `undefined` if nothing is there. */
  stat(path: string): Promise<FileInfo | undefined>;
  /** What a folder directly holds, by name. */
  list(path: string): Promise<Map<string, FileInfo>>;
  /** A reader for a file that `stat` or `list` described. It holds nothing open. */
  open(path: string, info: FileInfo): ByteReader;
  /** Starts a file of `size` bytes, and the folders above it. */
  create(path: string, size: number, options: CreateOptions): Promise<ByteSink>;
  /** Moves a file over any that is at `to`, or a folder to a free name, in one step. */
  rename(from: string, to: string): Promise<void>;
  /** Removes a file, or a folder and all in it. A path that does not exist is no error. */
  remove(path: string): Promise<void>;
  /** Makes the names in a folder durable. */
  syncFolder(path: string): Promise<void>;
  /** The absolute path with links resolved, for telling whether two paths are the same place. */
  canonical(path: string): Promise<string>;
  /** Given by a store that cannot rename folders. Outputs are then committed through it. */
  readonly uploads?: Uploads;
}
