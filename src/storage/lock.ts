// A lock between processes, on one machine or several, that a dead holder does not keep. It is a folder in which each
// contender makes an empty file, named `1.PID.TOKEN.HOST` for version 1. Whoever then finds itself alone there holds it.
import fs from "node:fs";
import { hostname } from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { withDetails } from "../errors.ts";
import { dropToken, HEARTBEAT_MS, isAlive, type Owner, takeToken } from "./liveness.ts";

const POLL_MS = 50;
const SILENCE_MS = 180_000;

/** A holder's heartbeat is the time of its file. */
function holderOf(file: string): Owner | undefined {
  const [, pid, token = "", host = ""] = /^1\.(\d+)\.([\w-]+)\.(.+)$/.exec(path.basename(file)) ?? [];
  const time = fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs;
  return time === undefined ? undefined : { host: decodeURIComponent(host), pid: Number(pid), token, time };
}

/** Removes the dead on the way. Each has a name of its own, so a waiter that is late removes nobody who is alive. */
function contenders(folder: string): string[] {
  return fs.readdirSync(folder).filter((name) => {
    const file = path.join(folder, name);
    if (isAlive(holderOf(file), SILENCE_MS)) return true;
    fs.rmSync(file, { force: true });
    return false;
  });
}

function enter(folder: string, name: string): boolean {
  try {
    fs.mkdirSync(folder, { recursive: true });
    if (contenders(folder).length > 0) return false;
    fs.closeSync(fs.openSync(path.join(folder, name), "wx"));
    if (contenders(folder).join() === name) return true;
  } catch (error) {
    // The last holder may just have taken the folder away.
    if ((error as NodeJS.ErrnoException).code !== "ENOENT" || !fs.existsSync(path.dirname(folder))) {
      leave(folder, name);
      throw withDetails(error, { file: folder });
    }
  }
  leave(folder, name);
  return false;
}

function leave(folder: string, name: string): void {
  try {
    fs.rmSync(path.join(folder, name), { force: true });
    fs.rmdirSync(folder);
  } catch {
    // Another contender is inside, or else the next one removes the folder.
  }
}

/** Runs `work` once no live process holds the lock at this path. */
export async function withLock<T>(folder: string, work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  const token = takeToken();
  const name = `1.${process.pid}.${token}.${encodeURIComponent(hostname())}`;
  const beat = (): void => fs.utimes(path.join(folder, name), new Date(), new Date(), () => {});
  const heartbeat = setInterval(beat, HEARTBEAT_MS).unref();
  try {
    while (!enter(folder, name)) {
      // Two that stepped back for each other should not meet again.
      await sleep(POLL_MS * (0.5 + Math.random()));
      signal?.throwIfAborted();
    }
    return await work();
  } finally {
    clearInterval(heartbeat);
    leave(folder, name);
    dropToken(token);
  }
}
