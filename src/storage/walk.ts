import type { Place } from "./place.ts";
import type { FileInfo } from "./storage.ts";

/** No checkpoint is deeper, and links can form a circle. */
const MAX_DEPTH = 8;

/** Every file under a folder, by its path inside it. */
export async function filesUnder(folder: Place, depth = 0): Promise<Map<string, FileInfo>> {
  const files = new Map<string, FileInfo>();
  for (const [name, info] of await folder.list()) {
    if (info.kind === "file") files.set(name, info);
    else if (depth < MAX_DEPTH) {
      for (const [inner, file] of await filesUnder(folder.child(name), depth + 1)) files.set(`${name}/${inner}`, file);
    }
  }
  return files;
}
