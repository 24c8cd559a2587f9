// Tells a staging folder that is in use from one that a dead process left.
import { randomInt } from "node:crypto";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { RestitchError } from "../../errors.ts";
import { dropToken, HEARTBEAT_MS, isAlive, type Owner, takeToken } from "../liveness.ts";
import type { Place } from "../place.ts";

export interface OwnerRecord extends Owner {
  readonly version: 1;
  /** Set while it holds, or asks for, the turn to put its output in place. */
  readonly commits?: boolean;
}

const OWNER_FILE = /^owner(-\d+)?\.json$/;
/** How long a job that waits for another owner lets it go without a heartbeat. */
export const PATIENCE_MS = 45_000;
/** How long a new staging folder may be without its owner's file. */
const BIRTH_MS = 500;
const POLL_MS = 1000;

export async function readJson<T>(file: Place): Promise<T | undefined> {
  try {
    return JSON.parse(await file.readText());
  } catch (error) {
    // Only a missing or torn file means "none": a storage that fails to answer has said nothing.
    if (error instanceof SyntaxError || (error as { code?: string }).code !== "io") return undefined;
    throw error;
  }
}

/** A rank has the same file each time that it is run. Any other job has a new one. */
export function ownerFile(rank: number = randomInt(2 ** 32, 2 ** 47)): string {
  return `owner-${rank}.json`;
}

/** The names in a folder that its owner may remove at any moment. */
export async function namesIn(folder: Place): Promise<string[]> {
  try {
    return [...(await folder.list()).keys()];
  } catch (error) {
    if (error instanceof RestitchError && error.code === "not-found") return [];
    throw error;
  }
}

/** Those who are at work in `folder`, but for the owner of the file `except`. */
export async function liveOwners(folder: Place, except?: string, silenceMs?: number): Promise<OwnerRecord[]> {
  const read = (name: string): Promise<OwnerRecord | undefined> => readJson(folder.child(name));
  const files = (await namesIn(folder)).filter((name) => OWNER_FILE.test(name) && name !== except);
  // A heartbeat replaces the file, which fails a read that had begun.
  const owners = await Promise.all(files.map(async (name) => (await read(name)) ?? read(name)));
  return owners.filter((owner): owner is OwnerRecord => isAlive(owner, silenceMs));
}

export async function isInUse(folder: Place, except?: string): Promise<boolean> {
  if (!folder.storage.uploads && (await namesIn(folder)).every((name) => name.endsWith(".tmp"))) await sleep(BIRTH_MS);
  return (await liveOwners(folder, except)).length > 0;
}

/**
 * Frees `folder` of dead owners, or gives false if one is at work. For an owner that the system cannot see, it waits
 * for the next heartbeat.
 */
export async function takeOver(folder: Place, signal?: AbortSignal): Promise<boolean> {
  const files = (await namesIn(folder)).filter((name) => OWNER_FILE.test(name));
  const seen = new Map<string, number>();
  for (;;) {
    const owners = await liveOwners(folder, undefined, PATIENCE_MS);
    if (owners.length === 0) break;
    for (const owner of owners) {
      if (isAlive(owner, Number.NEGATIVE_INFINITY) || owner.time !== (seen.get(owner.token) ?? owner.time))
        return false;
      seen.set(owner.token, owner.time);
    }
    await sleep(POLL_MS);
    signal?.throwIfAborted();
  }
  for (const name of files) await folder.child(name).remove();
  return true;
}

/** Keeps saying, in a file of `folder`, that this process is at work there. */
export class Heartbeat {
  readonly file: Place;
  #token = "";
  #commits: true | undefined;
  #timer: NodeJS.Timeout | undefined;
  #beating: Promise<unknown> = Promise.resolve();

  constructor(folder: Place, rank?: number) {
    this.file = folder.child(ownerFile(rank));
  }

  get owner(): OwnerRecord {
    const [token, commits] = [this.#token, this.#commits];
    return { version: 1, host: hostname(), pid: process.pid, token, time: Date.now(), commits };
  }

  async start(): Promise<void> {
    this.#token ||= takeToken();
    await this.#beat();
    this.#timer = setInterval(() => this.#beat().catch(() => {}), HEARTBEAT_MS).unref();
  }

  announce(commits: boolean): Promise<void> {
    this.#commits = commits || undefined;
    return this.#beat();
  }

  /** Stops the heartbeat, and leaves the file. */
  async hold(): Promise<void> {
    clearInterval(this.#timer);
    await this.#beating;
  }

  /** Stops the heartbeat and removes the file, while this process still counts as alive. */
  async pause(): Promise<void> {
    await this.hold();
    await this.file.remove();
  }

  async stop(): Promise<void> {
    dropToken(this.#token);
    this.#token = "";
    await this.pause();
  }

  #beat(): Promise<void> {
    const beat = this.#beating.then(() => this.file.replace(JSON.stringify(this.owner), { sync: false }));
    this.#beating = beat.catch(() => {});
    return beat;
  }
}
