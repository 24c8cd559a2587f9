import { posix } from "node:path";
import { RestitchError } from "../errors.ts";
import { MAX_TEXT_BYTES } from "../limits.ts";
import type { ByteSource } from "../tensor/source.ts";
import { readAll } from "./bytes.ts";
import { writeAt } from "./descriptors.ts";
import { lfsPointerAt } from "./lfs.ts";
import type { CreateOptions, FileInfo, Storage } from "./storage.ts";

/** A path in a storage. */
export class Place {
  readonly storage: Storage;
  readonly path: string;

  constructor(storage: Storage, path: string) {
    this.storage = storage;
    // Windows takes either slash, and `C:` alone is not the drive's root.
    const slashed = process.platform === "win32" ? path.replaceAll("\\", "/").replace(/^[a-z]:$/i, "$&/") : path;
    this.path = slashed.replace(/(?<=[^/:])\/+$/, "");
  }

  get name(): string {
    return posix.basename(this.path);
  }

  get parent(): Place {
    return new Place(this.storage, posix.dirname(this.path));
  }

  /** A path inside this folder. `name` may come from an index, so one that leads outside is refused. */
  child(name: string): Place {
    if (/^([/\\]|[a-z]:[/\\])|\0|(^|[/\\])\.\.([/\\]|$)/i.test(name) || name === "") {
      const reason = `the file name ${JSON.stringify(name)} points outside the checkpoint`;
      throw new RestitchError("damaged", reason, { file: this.path });
    }
    return new Place(this.storage, this.path.endsWith("/") ? this.path + name : `${this.path}/${name}`);
  }

  stat(): Promise<FileInfo | undefined> {
    return this.storage.stat(this.path);
  }

  /** The folder's content, in a fixed order. */
  async list(): Promise<Map<string, FileInfo>> {
    return new Map([...(await this.storage.list(this.path))].sort(([a], [b]) => (a < b ? -1 : 1)));
  }

  async isFolder(): Promise<boolean> {
    return (await this.stat())?.kind === "folder";
  }

  /** Empty for a file, or where nothing is there. */
  async listIfFolder(): Promise<Map<string, FileInfo>> {
    return (await this.isFolder()) ? this.list() : new Map();
  }

  /** Refuses a Git LFS pointer, so that no reader takes one for damage. Pass `known` to save a lookup. */
  async open(known?: FileInfo): Promise<ByteSource> {
    const bytes = await this.openAsIs(known);
    const pointer = await lfsPointerAt(bytes);
    if (pointer) throw pointer;
    return bytes;
  }

  /** For a file that the job may not need. */
  async openAsIs(known?: FileInfo): Promise<ByteSource> {
    const info = known ?? (await this.stat());
    if (info?.kind !== "file") {
      throw new RestitchError("not-found", info ? "it is a folder, not a file" : "no such file", { file: this.path });
    }
    return this.storage.open(this.path, info);
  }

  async readText(): Promise<string> {
    return readText(await this.openAsIs());
  }

  /** Writes a small file whole. */
  async write(content: string | Uint8Array, options: CreateOptions): Promise<void> {
    const bytes = typeof content === "string" ? Buffer.from(content) : content;
    const sink = await this.storage.create(this.path, bytes.length, options);
    try {
      if ("address" in sink) writeAt(sink.address, bytes, 0);
      else await sink.write(0, bytes);
    } catch (error) {
      await sink.abort();
      throw error;
    }
    await sink.finish();
  }

  /** Writes a small file so that a reader finds the old content or the new, and never a part. */
  async replace(content: string | Uint8Array, { sync }: CreateOptions): Promise<void> {
    if (this.storage.uploads) return this.write(content, { sync });
    const draft = new Place(this.storage, `${this.path}.tmp`);
    await draft.write(content, { sync });
    await this.storage.rename(draft.path, this.path);
  }

  remove(): Promise<void> {
    return this.storage.remove(this.path);
  }
}

/** UTF-8, less its byte order mark if it has one. */
export async function readText(source: ByteSource): Promise<string> {
  if (source.size > MAX_TEXT_BYTES) {
    throw new RestitchError("unsupported", `${source.size} bytes is too large for a text file`, { file: source.name });
  }
  const bytes = await readAll(source);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new RestitchError("damaged", "it is not UTF-8 text", { file: source.name, hint: "Save it as UTF-8", cause });
  }
}
