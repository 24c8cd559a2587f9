// Whether the owner of a lock or a staging folder is still at work.

import { createHash, randomBytes } from "node:crypto";
import fs from "node:fs";
import { hostname } from "node:os";
import { threadId } from "node:worker_threads";
import { attempt } from "../errors.ts";

export interface Owner {
  readonly host: string;
  readonly pid: number;
  /** `SCOPE_START_THREAD_RANDOM`, from `takeToken`. Any other text says nothing about its process. */
  readonly token: string;
  /** Its last heartbeat, in milliseconds since 1970. */
  readonly time: number;
}

export const HEARTBEAT_MS = 10_000;

/** This thread's tokens, shared with any other copy of the library in it. */
const TOKENS = Symbol.for("restitch.tokens");
const ownTokens: Set<string> = Reflect.get(globalThis, TOKENS) ?? new Set();
Reflect.set(globalThis, TOKENS, ownTokens);

/** What Linux says, and "" elsewhere. */
const fromProc = (read: () => string): string => attempt(read) ?? "";

/** When a process started, which tells it from a later one with its PID. A zombie has "0". */
function startOf(pid: number | "self"): string {
  const stat = fromProc(() => fs.readFileSync(`/proc/${pid}/stat`, "utf8"));
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  return fields[0] === "Z" ? "0" : (fields[19] ?? "");
}

/** Where this process's PID has a meaning: one PID namespace, until the machine restarts. */
function pidScope(): string {
  return fromProc(() => {
    const names = fs.readFileSync("/proc/sys/kernel/random/boot_id", "utf8") + fs.readlinkSync("/proc/self/ns/pid");
    return createHash("sha256").update(names).digest("hex").slice(0, 12);
  });
}

/** A token that counts as alive until it is dropped. */
export function takeToken(): string {
  const token = [pidScope(), startOf("self"), threadId, randomBytes(6).toString("hex")].join("_");
  ownTokens.add(token);
  return token;
}

export function dropToken(token: string): void {
  ownTokens.delete(token);
}

/**
 * The system is asked about a process that it can see, which so stays alive while it is suspended or busy. One on
 * another machine, in another container or on another thread is dead after `silenceMs` without a heartbeat.
 */
export function isAlive(owner: Owner | undefined, silenceMs = 900_000): boolean {
  if (!owner) return false;
  const isRecent = Date.now() - owner.time <= silenceMs;
  const [, scope, start, thread] = /^(\w*)_(\d*)_(\d+)_\w+$/.exec(owner.token) ?? [];
  if (scope ? scope !== pidScope() : owner.host !== hostname()) return isRecent;
  if (owner.pid === process.pid) {
    if (start !== startOf("self")) return false;
    return Number(thread) === threadId ? ownTokens.has(owner.token) : isRecent;
  }
  try {
    process.kill(owner.pid, 0);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EPERM") return false;
  }
  // A container may have been left with the /proc of its host.
  const actual = fromProc(() => fs.readlinkSync("/proc/self")) === String(process.pid) && startOf(owner.pid);
  return start && actual ? start === actual : isRecent;
}
