import type { Place } from "./place.ts";
import type { FileInfo } from "./storage.ts";

/** No checkpoint is deeper, and links can form a circle. */
const MAX_DEPTH = 8;

/** Every file under a folder, by its path inside it. What `skips` picks by its own name is not entered. */
export async function filesUnder(folder: Place, skips?: (name: string) => boolean): Promise<Map<string, FileInfo>> {
  const files = new Map<string, FileInfo>();
  const visit = async (place: Place, above: string[]): Promise<void> => {
    for (const [name, info] of await place.list()) {
      if (skips?.(name)) continue;
      if (info.kind === "file") files.set([...above, name].join("/"), info);
      else if (above.length < MAX_DEPTH) await visit(place.child(name), [...above, name]);
    }
  };
  await visit(folder, []);
  return files;
}
