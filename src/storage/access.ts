// What a local file system knows of a path beyond its content: links, mounts, owners and permissions.

import fs from "node:fs";
import path, { posix } from "node:path";
import { attempt, RestitchError, withDetails } from "../errors.ts";
import { localStorage } from "./local.ts";
import type { Place } from "./place.ts";

const [OWNER_WRITES, SETGID] = [0o200, 0o2000];

/** Nothing for a path that is missing, or on another kind of storage. A link is not followed. */
function statOf({ storage, path }: Place): fs.Stats | undefined {
  try {
    return storage === localStorage ? fs.lstatSync(path, { throwIfNoEntry: false }) : undefined;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "ENOTDIR") return undefined;
    throw withDetails(error, { file: path });
  }
}

/** A path and all under it, each by its name inside, parents first. */
function treeOf(place: Place, name = ""): [name: string, place: Place, stats: fs.Stats][] {
  const stats = statOf(place);
  if (!stats) return [];
  const inner = stats.isDirectory() ? fs.readdirSync(place.path).filter((each) => !each.includes(".restitch-")) : [];
  return [[name, place, stats], ...inner.flatMap((each) => treeOf(place.child(each), posix.join(name, each)))];
}

/** Throws if replacing `target` would remove a link or a device, or something that has been made read-only. */
export function assertUnprotected(target: Place): void {
  for (const [name, place, stats] of treeOf(target)) {
    const refuse = (what: string, hint: string): RestitchError =>
      new RestitchError("exists", `it is ${what}, so it will not be replaced`, { file: place.path, hint });
    if (stats.isSymbolicLink()) {
      const real = path.resolve(place.parent.path, fs.readlinkSync(place.path));
      throw refuse("a symbolic link", `Remove the link${name ? "" : `, or write to ${real} itself`}`);
    }
    if (!stats.isFile() && !stats.isDirectory()) throw refuse("a device, a pipe or a socket", "Write somewhere else");
    if (!(stats.mode & OWNER_WRITES)) throw refuse("write-protected", "Write somewhere else, or run chmod -R u+w");
  }
}

function identityOf(file: string): string {
  const stats = attempt(() => fs.statSync(file, { bigint: true }));
  return stats?.ino ? `${stats.dev} ${stats.ino}` : file;
}

/** Whether `inner` is `outer` or lies in it. Both must be canonical. Inodes see through bind mounts and letter case. */
export function contains(outer: Place, inner: Place): boolean {
  if (outer.storage !== inner.storage) return false;
  // Some object stores take `a//b` and `a/./b` for `a/b`.
  if (posix.normalize(`${inner.path}/`).startsWith(posix.normalize(`${outer.path}/`))) return true;
  if (outer.storage !== localStorage) return false;
  const wanted = identityOf(outer.path);
  for (let at = inner.path; identityOf(at) !== wanted; at = path.dirname(at)) if (at === path.dirname(at)) return false;
  return true;
}

export function isMountPoint(place: Place): boolean {
  const stats = statOf(place);
  if (!stats) return false;
  if (stats.isDirectory() && stats.dev !== statOf(place.parent)?.dev) return true;
  // A bind mount may be on its parent's device.
  const mounts = attempt(() => fs.readFileSync("/proc/self/mountinfo", "utf8")) ?? "";
  const escaped = place.path.replace(/[ \t\n\\]/g, (each) => `\\${each.charCodeAt(0).toString(8).padStart(3, "0")}`);
  return mounts.split("\n").some((line) => line.split(" ")[4] === escaped);
}

/** Whether a file or folder can be made beside `place`. */
export function canCreateBeside({ storage, parent }: Place): boolean {
  if (storage !== localStorage) return false;
  try {
    fs.accessSync(parent.path, fs.constants.W_OK);
    return true;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ENOENT";
  }
}

/** Whether a local folder must stay the one that it is, so that only its content can be replaced. */
export function isFixed(folder: Place): boolean {
  if (!statOf(folder)?.isDirectory()) return false;
  return !canCreateBeside(folder) || identityOf(".") === identityOf(folder.path) || isMountPoint(folder);
}

function succeeds(action: () => void): boolean {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

/** As far as this user and this file system allow. A group that cannot be given gets no more than others do. */
function setAccess({ path }: Place, { uid, gid }: fs.Stats, mode: number): void {
  const hasGroup = [uid, -1].some((owner) => succeeds(() => fs.chownSync(path, owner, gid)));
  succeeds(() => fs.chmodSync(path, hasGroup ? mode & 0o7777 : (mode & 0o5707) | (mode & ((mode & 0o7) << 3))));
}

/** Makes a staging folder no more open than what it will replace, and has new files in it join that one's group. */
export function restrictLike(folder: Place, target: Place): void {
  const old = statOf(target);
  if (!old) return;
  const mode = old.isDirectory() ? old.mode : old.mode | ((old.mode & 0o444) >> 2) | SETGID;
  setAccess(folder, old, mode | 0o700);
}

/** Gives each path in `fresh` the owner, group and mode of its namesake in `old`, or what all of its kind there share. */
export function copyAccess(old: Place, fresh: Place): void {
  const before = new Map(treeOf(old).map(([name, , stats]) => [name, stats]));
  if (before.size === 0) return;
  const [folders, files] = [true, false].map((isFolder) => {
    const kind = [...before.values()].filter((stats) => stats.isDirectory() === isFolder);
    return { like: kind[0], mode: kind.reduce((mode, stats) => mode & stats.mode, 0o7777) };
  });
  for (const [name, place, stats] of treeOf(fresh)) {
    const namesake = before.get(name);
    const isAlike = namesake?.isDirectory() === stats.isDirectory();
    const { like, mode } = isAlike ? { like: namesake, mode: namesake.mode } : stats.isDirectory() ? folders : files;
    if (like) setAccess(place, like, mode);
  }
}
