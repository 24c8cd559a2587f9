import { RestitchError } from "../../errors.ts";
import { Place } from "../../storage/place.ts";
import type { FileInfo, Storage } from "../../storage/storage.ts";
import type { ByteSource } from "../../tensor/source.ts";

async function refuseChange(file: string): Promise<never> {
  throw new RestitchError("invalid", "it cannot be changed", { file });
}

/** A read-only folder at `root` that holds these files, so that a checkpoint can be checked before it exists. */
export function folderOfFiles(root: string, files: ReadonlyMap<string, ByteSource>): Place {
  const sources = new Map(Array.from(files, ([name, bytes]) => [`${root}/${name}`, bytes]));
  const list = (path: string): Map<string, FileInfo> => {
    const found = new Map<string, FileInfo>();
    for (const [file, { size, version }] of sources) {
      if (!file.startsWith(`${path}/`)) continue;
      const [name, deeper] = file.slice(path.length + 1).split("/");
      found.set(name, deeper === undefined ? { kind: "file", size, version } : { kind: "folder", size: 0 });
    }
    return found;
  };
  const storage: Storage = {
    async stat(path) {
      const file = sources.get(path);
      if (file) return { kind: "file", size: file.size, version: file.version };
      return list(path).size > 0 ? { kind: "folder", size: 0 } : undefined;
    },
    list: async (path) => list(path),
    open: (path) => sources.get(path) as ByteSource,
    canonical: async (path) => path,
    create: refuseChange,
    rename: refuseChange,
    remove: refuseChange,
    syncFolder: refuseChange,
  };
  return new Place(storage, root);
}
