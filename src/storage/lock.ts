// A lock between processes, on one machine or several, that a dead holder does not keep.
import { randomUUID } from "node:crypto";
import fs from "node:fs";
import { hostname } from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { withDetails } from "../errors.ts";

/** The one file in a lock's folder. Its modification time is a heartbeat. */
interface Holder {
  readonly version: 1;
  readonly host: string;
  readonly pid: number;
}

const POLL_MS = 50;
const HEARTBEAT_MS = 10_000;
const DEAD_AFTER_MS = 180_000;

const held = new Set<string>();

function codeOf(error: unknown): string {
  return (error as NodeJS.ErrnoException).code ?? "";
}

function isAlive(file: string): boolean {
  try {
    if (Date.now() - fs.statSync(file).mtimeMs > DEAD_AFTER_MS) return false;
    const { version, host, pid }: Holder = JSON.parse(fs.readFileSync(file, "utf8"));
    if (version !== 1 || host !== hostname()) return true;
    return pid === process.pid ? held.has(path.basename(file)) : process.kill(pid, 0);
  } catch (error) {
    return ["EPERM", "EACCES"].includes(codeOf(error));
  }
}

/** Holders are removed by their own names, so a waiter that is late cannot break the lock of the one that was not. */
function vacate(folder: string, isGone: (file: string) => boolean): void {
  try {
    for (const name of fs.readdirSync(folder))
      if (isGone(path.join(folder, name))) fs.rmSync(path.join(folder, name), { force: true });
    fs.rmdirSync(folder);
  } catch (error) {
    if (!["ENOENT", "ENOTEMPTY", "EEXIST"].includes(codeOf(error))) throw withDetails(error, { file: folder });
  }
}

/** A folder cannot be renamed over one that holds a file, and it arrives with its holder already inside. */
function tryToTake(folder: string, token: string): boolean {
  const draft = `${folder}.${token}`;
  try {
    fs.mkdirSync(draft, { recursive: true });
    fs.writeFileSync(
      path.join(draft, token),
      JSON.stringify({ version: 1, host: hostname(), pid: process.pid } satisfies Holder),
    );
    fs.renameSync(draft, folder);
    return true;
  } catch (error) {
    const isTaken = ["ENOTEMPTY", "EEXIST", ...(process.platform === "win32" ? ["EPERM"] : [])].includes(codeOf(error));
    if (fs.existsSync(draft)) fs.rmSync(draft, { recursive: true });
    if (isTaken && (error as NodeJS.ErrnoException).syscall === "rename") return false;
    throw withDetails(error, { file: folder });
  }
}

/** Runs `work` once no live process holds the lock, which is a folder at this path. */
export async function withLock<T>(folder: string, work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  const token = randomUUID();
  const own = path.join(folder, token);
  while (!tryToTake(folder, token)) {
    do {
      await sleep(POLL_MS);
      signal?.throwIfAborted();
      vacate(folder, (file) => !isAlive(file));
    } while (fs.existsSync(folder));
  }
  held.add(token);
  const heartbeat = setInterval(() => fs.utimes(own, new Date(), new Date(), () => {}), HEARTBEAT_MS).unref();
  try {
    return await work();
  } finally {
    clearInterval(heartbeat);
    held.delete(token);
    vacate(folder, (file) => file === own);
  }
}
