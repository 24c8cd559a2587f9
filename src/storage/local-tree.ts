// What only a file system knows about a folder and all in it: links and permissions. Links are never followed.
import fs from "node:fs";
import path from "node:path";
import { withDetails } from "../errors.ts";

/** A folder that has gone meanwhile, or that we may not read, counts as empty. */
function* walk(folder: string): Generator<[string, fs.Dirent]> {
  let entries: fs.Dirent[] = [];
  try {
    entries = fs.readdirSync(folder, { withFileTypes: true });
  } catch (error) {
    const { code = "" } = error as NodeJS.ErrnoException;
    if (!["ENOENT", "ENOTDIR", "EACCES"].includes(code)) throw withDetails(error, { file: folder });
  }
  for (const entry of entries) {
    const file = path.join(folder, entry.name);
    yield [file, entry];
    if (entry.isDirectory()) yield* walk(file);
  }
}

function pathsNeededBy(link: string): string[] {
  if (!fs.existsSync(link)) return [];
  const needed: string[] = [];
  const follow = (from: string, way: string): string =>
    way.split(/[/\\]/).reduce((at, part) => {
      const next = path.join(at, part);
      if (!fs.lstatSync(next).isSymbolicLink()) return next;
      needed.push(next);
      return resolve(next);
    }, from);
  const resolve = (file: string): string => {
    const target = fs.readlinkSync(file);
    const { root } = path.parse(target);
    return follow(root || path.dirname(file), target.slice(root.length));
  };
  const target = resolve(link);
  return [target, ...needed];
}

/** Each working link under `folder`, with the real paths that it needs: its target, and the links on the way there. */
export function linksUnder(folder: string): [link: string, needed: string[]][] {
  const links = [...walk(fs.realpathSync(folder))].filter(([, entry]) => entry.isSymbolicLink());
  return links.map(([link]) => [link, pathsNeededBy(link)]);
}

/** Whether anything in `folder` lacks write permission. Root may remove it anyway, but someone meant it to stay. */
export function isWriteProtected(folder: string): boolean {
  const inside = [...walk(folder)].filter(([, entry]) => !entry.isSymbolicLink()).map(([file]) => file);
  return [folder, ...inside].some((file) => {
    const stats = fs.statSync(file, { throwIfNoEntry: false });
    return stats !== undefined && (stats.mode & 0o222) === 0;
  });
}
