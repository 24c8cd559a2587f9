// Tells whether a local file is still the one that was opened, and has not been written to since.
import type { Stats } from "node:fs";
import { RestitchError } from "../errors.ts";
import type { FileStamp } from "../tensor/source.ts";

export function stampOf({ size, mtimeMs, ctimeMs, ino, mode, uid, gid, nlink }: Stats): FileStamp {
  return { size, modified: mtimeMs, changed: ctimeMs, inode: ino, attributes: `${mode} ${uid} ${gid} ${nlink}` };
}

/**
 * A writer can set the modification time back, but not the change time. That also moves with a `chmod`, a new hard
 * link or an unlink, none of which alters the content.
 */
export function assertUnchanged(before: FileStamp, stats: Stats): void {
  const now = stampOf(stats);
  const isExplained =
    now.changed === before.changed || (now.inode === before.inode && now.attributes !== before.attributes);
  if (now.size === before.size && now.modified === before.modified && isExplained) return;
  throw new RestitchError("damaged", "the file changed after it was opened", { hint: "Is a job still writing it?" });
}
