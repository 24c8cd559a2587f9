// Several nodes' folders as one, so that no format need know that a checkpoint is spread out.
import { getOrInsert } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import type { ByteSource } from "../tensor/source.ts";
import { readRange } from "./bytes.ts";
import { Place } from "./place.ts";
import type { FileInfo, Storage } from "./storage.ts";

const COMPARED_BYTES = 2 ** 20;

/**
 * A read-only folder with all that `folders` hold. It goes by the path of the first. Of the files named in `perNode`,
 * which may differ, the first folder's stands for all, unless a reader looks at each through `underlying`.
 */
export async function overlay(folders: readonly Place[], perNode: readonly string[]): Promise<Place> {
  for (const folder of folders) {
    const info = await folder.stat();
    if (!info) throw new RestitchError("not-found", "no such folder", { file: folder.path });
    if (info.kind === "folder") continue;
    throw new RestitchError("invalid", "it is a file, and several sources must be the folders of one checkpoint", {
      file: folder.path,
    });
  }
  await assertAgree(folders, perNode);
  return new Place(new Overlay(folders), folders[0].path);
}

/** The places that `place` stands for: itself, unless it lies in an overlay. */
export function underlying(place: Place): Place[] {
  return place.storage instanceof Overlay ? place.storage.resolve(place.path) : [place];
}

class Overlay implements Storage {
  readonly #folders: readonly Place[];
  /** Where each file that has been described lies. */
  readonly #places = new Map<string, Place>();

  constructor(folders: readonly Place[]) {
    this.#folders = folders;
  }

  /** A path outside the folders, such as that of a config above them, means what it does for the first. */
  resolve(path: string): Place[] {
    const [{ storage, path: root }] = this.#folders;
    if (path === root) return [...this.#folders];
    if (!path.startsWith(`${root}/`)) return [new Place(storage, path)];
    return this.#folders.map((folder) => folder.child(path.slice(root.length + 1)));
  }

  async stat(path: string): Promise<FileInfo | undefined> {
    for (const place of this.resolve(path)) {
      const info = await place.stat();
      if (!info) continue;
      this.#places.set(path, place);
      return info;
    }
    return undefined;
  }

  async list(path: string): Promise<Map<string, FileInfo>> {
    const found = new Map<string, FileInfo>();
    for (const folder of this.resolve(path)) {
      if (!(await folder.stat())) continue;
      for (const [name, info] of await folder.list()) {
        if (found.has(name)) continue;
        found.set(name, info);
        this.#places.set(new Place(this, path).child(name).path, folder.child(name));
      }
    }
    return found;
  }

  open(path: string, info: FileInfo): ByteSource {
    const place = this.#places.get(path) ?? this.resolve(path)[0];
    return place.storage.open(place.path, info);
  }

  async canonical(path: string): Promise<string> {
    return path;
  }

  readonly create = refuseChange;
  readonly rename = refuseChange;
  readonly remove = refuseChange;
  readonly syncFolder = refuseChange;
}

async function refuseChange(file: string): Promise<never> {
  throw new RestitchError("invalid", "several folders that are opened as one cannot be changed", { file });
}

/** Throws unless each name means the same in all the folders that have it. */
async function assertAgree(folders: readonly Place[], perNode: readonly string[]): Promise<void> {
  const byName = new Map<string, { place: Place; info: FileInfo }[]>();
  const seen = new Set<string>();
  for (const folder of folders) {
    // A folder on a shared disk may be given once for each node.
    const real = await folder.storage.canonical(folder.path);
    if (seen.has(real)) continue;
    seen.add(real);
    for (const [name, info] of await folder.list()) {
      if (!perNode.includes(name)) getOrInsert(byName, name, () => []).push({ place: folder.child(name), info });
    }
  }
  for (const [first, ...others] of byName.values()) {
    for (const { place, info } of others) {
      const alike = info.kind === first.info.kind && info.size === first.info.size;
      if (alike && info.kind === "folder") continue;
      if (alike && (await sameBytes(await first.place.open(first.info), await place.open(info)))) continue;
      throw new RestitchError("invalid", `it differs from ${first.place.path}, which has the same name`, {
        file: place.path,
        hint: "The folders may be from different saves; if they are not, move one of the two away",
      });
    }
    const places = [first, ...others].map(({ place }) => place);
    if (first.info.kind === "folder" && others.length > 0) await assertAgree(places, perNode);
  }
}

async function sameBytes(a: ByteSource, b: ByteSource): Promise<boolean> {
  for (let at = 0; at < a.size; at += COMPARED_BYTES) {
    const length = Math.min(COMPARED_BYTES, a.size - at);
    const [left, right] = await Promise.all([readRange(a, at, length), readRange(b, at, length)]);
    if (!left.equals(right)) return false;
  }
  return true;
}
