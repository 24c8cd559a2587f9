import fs from "node:fs";
import nodePath from "node:path";
import { mapConcurrently } from "../concurrency.ts";
import { errorsAbout, RestitchError } from "../errors.ts";
import type { FileStamp } from "../tensor/source.ts";
import { exchange } from "./exchange.ts";
import * as calls from "./file-calls.ts";
import { stampOf } from "./file-stamp.ts";
import { readFileAt } from "./open-file.ts";
import { preallocate } from "./preallocate.ts";
import type { DirectSink, FileInfo, Storage } from "./storage.ts";

/** Flushing while the engine still writes overlaps the disk's work with ours. */
const BACKGROUND_FLUSH_MS = 100;

/** What `stat` and `list` saw of each file, so that `open` need not ask again. */
const stamps = new WeakMap<FileInfo, FileStamp>();

/** A link that leads nowhere counts as missing. A device, a pipe or a socket is `special`. */
async function describe(path: string): Promise<FileInfo | "special" | undefined> {
  try {
    const stats = await calls.stat(path);
    if (stats.isDirectory()) return { kind: "folder", size: 0 };
    if (!stats.isFile()) return "special";
    const info: FileInfo = { kind: "file", size: stats.size, version: String(stats.mtimeMs), modified: stats.mtimeMs };
    stamps.set(info, stampOf(stats));
    return info;
  } catch (error) {
    if (["ENOENT", "ENOTDIR", "ELOOP"].includes((error as NodeJS.ErrnoException).code ?? "")) return undefined;
    throw error;
  }
}

function canonical(path: string): string {
  const absolute = nodePath.resolve(path);
  if (fs.existsSync(absolute)) return fs.realpathSync(absolute);
  return nodePath.join(canonical(nodePath.dirname(absolute)), nodePath.basename(absolute));
}

/** Holds one descriptor from the start, since only one that was open during a failed writeback is told of it. */
async function syncingSink(path: string): Promise<DirectSink> {
  const handle = await fs.promises.open(path, "r+");
  let flushing: Promise<void> | undefined;
  let failure: unknown;
  const timer = setInterval(() => {
    flushing ??= handle.datasync().then(
      () => {
        flushing = undefined;
      },
      (error) => {
        failure = error;
      },
    );
  }, BACKGROUND_FLUSH_MS).unref();
  const end = async (last: () => Promise<void>): Promise<void> => {
    clearInterval(timer);
    await flushing;
    await errorsAbout({ file: path }, async () => last().finally(() => handle.close()));
  };
  return {
    address: { path },
    finish: () => end(() => (failure ? Promise.reject(failure) : handle.sync())),
    abort: () => end(async () => {}),
  };
}

/** The file system. */
export const localStorage: Storage & { exchange: typeof exchange } = {
  stat: (path) =>
    errorsAbout({ file: path }, async () => {
      const info = await describe(path);
      if (info !== "special") return info;
      // It cannot be read at a position, and renaming an output over it would remove it.
      throw new RestitchError("unsupported", "it is a device, a pipe or a socket", { hint: "Use an ordinary file" });
    }),

  list: (path) =>
    errorsAbout({ file: path }, async () => {
      const names = await calls.readdir(path);
      const infos = await mapConcurrently(names, (name) => describe(`${path}/${name}`));
      return new Map(infos.flatMap((info, index) => (info && info !== "special" ? [[names[index], info]] : [])));
    }),

  open(path, info) {
    const { size, version } = info;
    const address = { path, stamp: stamps.get(info) };
    return { name: path, size, version, address, read: (into, position) => readFileAt(address, into, position) };
  },

  create: (path, size, { sync, exclusive }) =>
    errorsAbout({ file: path }, async () => {
      fs.mkdirSync(nodePath.dirname(path), { recursive: true });
      const descriptor = fs.openSync(path, exclusive ? "wx" : "w");
      await preallocate(path, descriptor, size).finally(() => fs.closeSync(descriptor));
      return sync ? syncingSink(path) : { address: { path }, finish: async () => {}, abort: async () => {} };
    }),

  rename: (from, to) => errorsAbout({ file: to }, async () => fs.renameSync(from, to)),

  exchange,

  remove: (path) => errorsAbout({ file: path }, async () => fs.promises.rm(path, { recursive: true, force: true })),

  syncFolder: (path) =>
    errorsAbout({ file: path }, async () => {
      if (process.platform === "win32") return;
      const handle = await fs.promises.open(path, "r");
      try {
        await handle.sync();
      } catch (error) {
        // Some network and FUSE file systems cannot sync a folder, and need not.
        if (!["EINVAL", "ENOTSUP"].includes((error as NodeJS.ErrnoException).code ?? "")) throw error;
      } finally {
        await handle.close();
      }
    }),

  canonical: (path) => errorsAbout({ file: path }, async () => canonical(path)),
};
