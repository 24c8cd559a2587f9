// Staging on a file system: write in the hidden folder, sync, and rename.
import type { Place } from "../../storage/place.ts";
import { isInside, type Site, type StagedFiles } from "./files.ts";

export function stageByRename(site: Site): StagedFiles {
  const { target, folder, kind, sync } = site;
  const { storage } = target;
  const [content, old] = [folder.child("new"), folder.child("old")];
  const placeOf = (name: string): Place => (kind === "file" ? content : content.child(name));
  const syncFolders = async (...folders: Place[]): Promise<void> => {
    if (sync) for (const path of new Set(folders.map((each) => each.path))) await storage.syncFolder(path);
  };
  const foldersAbove = (name: string): Place[] => {
    const parts = name.split("/").slice(0, -1);
    return [content, ...parts.map((_, index) => content.child(parts.slice(0, index + 1).join("/")))];
  };

  return {
    create: ({ name, size }) => storage.create(placeOf(name).path, size, { sync }),

    sizeOf: async (name) => (await placeOf(name).stat())?.size,

    async publish(files) {
      if (kind === "folder") await syncFolders(...files.flatMap(({ name }) => foldersAbove(name)));
      if (isInside(site)) {
        const names = [...new Set(files.map(({ name }) => name.split("/")[0]))];
        for (const name of names) {
          if (name === names.at(-1)) await syncFolders(target);
          await storage.rename(content.child(name).path, target.child(name).path);
        }
      } else {
        // A folder cannot be renamed over another. If we die between the two steps, `mend` undoes the first.
        if (kind === "folder" && (await target.stat())) await storage.rename(target.path, old.path);
        await storage.rename(content.path, target.path);
      }
      await syncFolders(folder.parent);
    },

    async mend() {
      if ((await old.stat()) && !(await target.stat())) await storage.rename(old.path, target.path);
    },

    release: async () => {},
  };
}
