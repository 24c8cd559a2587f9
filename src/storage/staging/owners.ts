// Tells a staging folder that is in use from one that a dead process left.
import { hostname } from "node:os";
import type { Place } from "../place.ts";

export interface Owner {
  readonly version: 1;
  readonly host: string;
  readonly pid: number;
  readonly token: string;
  /** When it last showed that it is alive, in milliseconds since 1970. */
  readonly time: number;
}

const OWNER_FILE = /^owner(-\d+)?\.json$/;
const HEARTBEAT_MS = 30_000;
/** An owner on another machine counts as dead after this long without a heartbeat. */
const DEAD_AFTER_MS = 900_000;

const ownTokens = new Set<string>();

export async function readJson<T>(file: Place): Promise<T | undefined> {
  try {
    return JSON.parse(await file.readText());
  } catch (error) {
    // Only a missing or torn file means "none": a storage that fails to answer has said nothing.
    if (error instanceof SyntaxError || (error as { code?: string }).code !== "io") return undefined;
    throw error;
  }
}

export function isAlive(owner: Owner | undefined): boolean {
  if (!owner || !(Date.now() - owner.time <= DEAD_AFTER_MS)) return false;
  if (owner.host !== hostname()) return true;
  if (owner.pid === process.pid) return ownTokens.has(owner.token);
  try {
    return process.kill(owner.pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "EPERM";
  }
}

function ownerFile(rank?: number): string {
  return rank === undefined ? "owner.json" : `owner-${rank}.json`;
}

/** A rank is run again only once it has died, so `ownRank` need not wait for its heartbeat to expire. */
export async function isInUse(folder: Place, ownRank?: number): Promise<boolean> {
  for (const name of (await folder.stat()) ? (await folder.list()).keys() : []) {
    if (!OWNER_FILE.test(name) || (ownRank !== undefined && name === ownerFile(ownRank))) continue;
    if (isAlive(await readJson(folder.child(name)))) return true;
  }
  return false;
}

/** Keeps saying, in a file of `folder`, that this process is at work there. */
export class Heartbeat {
  readonly #file: Place;
  readonly #token = `${Date.now().toString(36)}${Math.random().toString(36).slice(2, 8)}`;
  #timer: NodeJS.Timeout | undefined;
  #beating: Promise<unknown> = Promise.resolve();

  constructor(folder: Place, rank?: number) {
    this.#file = folder.child(ownerFile(rank));
  }

  get owner(): Owner {
    return { version: 1, host: hostname(), pid: process.pid, token: this.#token, time: Date.now() };
  }

  async start(): Promise<void> {
    ownTokens.add(this.#token);
    await this.#beat();
    this.#timer = setInterval(() => {
      this.#beating = this.#beat().catch(() => {});
    }, HEARTBEAT_MS).unref();
  }

  /** Stops the heartbeat and removes the file, while this process still counts as alive. */
  async pause(): Promise<void> {
    clearInterval(this.#timer);
    await this.#beating;
    await this.#file.remove();
  }

  async stop(): Promise<void> {
    ownTokens.delete(this.#token);
    await this.pause();
  }

  #beat(): Promise<void> {
    return this.#file.replace(JSON.stringify(this.owner), { sync: false });
  }
}
