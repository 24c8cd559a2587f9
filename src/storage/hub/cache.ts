// One model in the cache that Python's huggingface_hub keeps: contents in blobs/, links to them in snapshots/COMMIT/,
// the commits of branches in refs/, and lists of files in trees/.

import { createHash, type Hash, randomUUID } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { attempt, errorsAbout, RestitchError, withDetails } from "../../errors.ts";
import { type RemoteFile, transfer } from "../http/ranges.ts";
import { withLock } from "../lock.ts";
import { COMMIT, type HubFile, hubFile, isPlainPath, type Repository, type Revision } from "./api.ts";

export interface DownloadOptions {
  signal?: AbortSignal;
  onBytes?: (bytes: number) => void;
}

export function hasherFor({ size, hash = "" }: HubFile): Hash {
  return hash.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
}

export function wrongHash(file: string): RestitchError {
  const hint = "Try again; if it persists, check HF_ENDPOINT and any proxy";
  const reason = "it was changed on the way, and lacks the hash that the Hub gives";
  return new RestitchError("damaged", reason, { file, hint });
}

function sizeOf(file: string): number | undefined {
  const stats = attempt(() => fs.statSync(file));
  return stats?.isFile() ? stats.size : undefined;
}

/** Makes a file under a temporary name, so that no reader sees a part of it. */
function publish(file: string, make: (draft: string) => void): void {
  const draft = `${file}.${randomUUID()}.incomplete`;
  try {
    fs.mkdirSync(path.dirname(file), { recursive: true });
    make(draft);
    fs.renameSync(draft, file);
  } catch (error) {
    if (fs.existsSync(draft)) fs.rmSync(draft);
    throw withDetails(error, { file });
  }
}

export class ModelCache {
  readonly #folder: string;
  readonly #locks: string;

  constructor(cache: string, { type, id }: Repository) {
    const name = `${type}--${id.replace("/", "--")}`;
    this.#folder = path.join(cache, name);
    this.#locks = path.join(cache, ".locks", name);
  }

  commitOf(revision: string): string | undefined {
    if (COMMIT.test(revision)) return revision;
    const ref = path.join(this.#folder, "refs", revision);
    const commit = sizeOf(ref) ? fs.readFileSync(ref, "utf8").trim() : "";
    return COMMIT.test(commit) ? commit : undefined;
  }

  /** The files of a revision that are here, which may not be all that it has. */
  revision(revision: string): Revision | undefined {
    const commit = this.commitOf(revision);
    if (!commit || !fs.existsSync(this.#link(commit, ""))) return undefined;
    const files = new Map<string, HubFile>();
    for (const name of fs.readdirSync(this.#link(commit, ""), { recursive: true, encoding: "utf8" })) {
      const size = sizeOf(this.#link(commit, name));
      if (size !== undefined) files.set(name.replaceAll(path.sep, "/"), { size });
    }
    return { commit, files };
  }

  /** All the files of a commit, cached or not, if a download has recorded them. */
  listing(commit: string): Revision | undefined {
    for (const file of [this.#ownListing(commit), path.join(this.#folder, "trees", `${commit}.json`)]) {
      try {
        const { format_version, files } = JSON.parse(fs.readFileSync(file, "utf8"));
        const entries = Object.entries<Record<string, unknown>>(files).map(
          ([name, it]) => [name, hubFile(it.lfs_size ?? it.size, it.lfs_sha256 ?? it.blob_id)] as const,
        );
        if (format_version === 1 && entries.every(([name, found]) => found && isPlainPath(name)))
          return { commit, files: new Map(entries) as Revision["files"] };
      } catch {
        // Without a record that can be read, the Hub is asked.
      }
    }
    return undefined;
  }

  setListing({ commit, files }: Revision): void {
    if (sizeOf(this.#ownListing(commit)) || [...files.values()].some(({ absence }) => absence)) return;
    const entries = [...files].map(([name, { size, hash }]) => [name, { size, blob_id: hash }]);
    const text = JSON.stringify({ format_version: 1, files: Object.fromEntries(entries) });
    publish(this.#ownListing(commit), (draft) => fs.writeFileSync(draft, text));
  }

  /** Where a file's content is, if all of it is here. */
  find(commit: string, name: string, { size, hash }: HubFile): string | undefined {
    return [...(hash ? [this.#blob(hash)] : []), this.#link(commit, name)].find((file) => sizeOf(file) === size);
  }

  setRef(revision: string, commit: string): void {
    if (this.commitOf(revision) === commit) return;
    publish(path.join(this.#folder, "refs", revision), (draft) => fs.writeFileSync(draft, commit));
  }

  /** Gives a blob that is here its name in a snapshot. */
  link(commit: string, name: string, { size, hash }: HubFile): void {
    const link = this.#link(commit, name);
    if (!hash || sizeOf(link) === size) return;
    publish(link, (draft) => {
      try {
        fs.symlinkSync(path.relative(path.dirname(link), this.#blob(hash)), draft);
      } catch {
        // Windows, and some network file systems, have no symbolic links.
        fs.copyFileSync(this.#blob(hash), draft, fs.constants.COPYFILE_FICLONE);
      }
    });
  }

  /** Keeps content whose hash has been checked. */
  store(hash: string, content: Uint8Array): void {
    publish(this.#blob(hash), (draft) => fs.writeFileSync(draft, content, { flush: true }));
  }

  /** Downloads a blob, from where any earlier attempt stopped. It appears only once its hash is right. */
  async download(remote: RemoteFile, hash: string, options: DownloadOptions): Promise<void> {
    const blob = this.#blob(hash);
    // Python guards its own partial files with a kind of lock that Node cannot take, so ours have another name.
    const partial = `${blob}.restitch.incomplete`;
    const work = async (): Promise<void> => {
      if (sizeOf(blob) === remote.size) return;
      fs.mkdirSync(path.dirname(blob), { recursive: true });
      const resumes = sizeOf(partial) !== undefined;
      const isRight =
        (await complete(partial, remote, hash, options)) ||
        (resumes && (await complete(partial, remote, hash, options)));
      if (!isRight) throw wrongHash(remote.name);
      fs.renameSync(partial, blob);
    };
    await errorsAbout({ file: partial }, () =>
      withLock(path.join(this.#locks, `${hash}.restitch`), work, options.signal),
    );
    options.onBytes?.(remote.size);
  }

  /** Given a listing under its own name, Python refuses a snapshot that lacks any file, and we fetch only what we read. */
  #ownListing(commit: string): string {
    return path.join(this.#folder, "trees", `${commit}.restitch.json`);
  }

  #blob(hash: string): string {
    return path.join(this.#folder, "blobs", hash);
  }

  #link(commit: string, name: string): string {
    return path.join(this.#folder, "snapshots", commit, name);
  }
}

/** Fetches what `partial` lacks, and says whether it then has the hash. If not, it is removed. */
async function complete(
  partial: string,
  remote: RemoteFile,
  hash: string,
  { signal, onBytes }: DownloadOptions,
): Promise<boolean> {
  const hasher = hasherFor({ size: remote.size, hash });
  const start = Math.min(sizeOf(partial) ?? 0, remote.size);
  if (start > 0) for await (const chunk of fs.createReadStream(partial, { signal })) hasher.update(chunk);
  const handle = await fs.promises.open(partial, fs.constants.O_WRONLY | fs.constants.O_CREAT);
  try {
    const take = (chunk: Buffer, position: number): void => {
      for (let done = 0; done < chunk.length; )
        done += fs.writeSync(handle.fd, chunk, done, chunk.length - done, position + done);
      hasher.update(chunk);
      onBytes?.(position + chunk.length);
    };
    await transfer(remote, start, remote.size, take, signal);
    await handle.sync();
  } finally {
    await handle.close();
  }
  if (hasher.digest("hex") === hash) return true;
  fs.rmSync(partial);
  return false;
}
