// One commit at a time to a target in an object store. Each contender makes a hidden folder and then lists the others:
// whoever finds itself alone goes on. That needs consistent listings, and no conditional write.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Place } from "../place.ts";
import { parseStagingName, type StagingFolder, stagingName } from "./files.ts";
import { Heartbeat, liveOwners } from "./owners.ts";

/** The key of a contender's folder. */
export const LOCK = "lock";
/** A holder on another machine may miss heartbeats for as long as a busy store is retried. */
const DEAD_AFTER_MS = 180_000;
const FIRST_WAIT_MS = 50;
const MAX_WAIT_MS = 3000;

/** Runs `work` once no other live process commits to this target. It is given the target's other staging folders. */
export async function withUploadLock<T>({ folder }: StagingFolder, work: (others: Place[]) => Promise<T>): Promise<T> {
  const { parent } = folder;
  const { targetName } = parseStagingName(folder.name);
  const [anyStaging, anyLock] = [stagingName(targetName, ""), stagingName(targetName, `${LOCK}.`)];
  for (let wait = FIRST_WAIT_MS; ; wait = Math.min(2 * wait, MAX_WAIT_MS)) {
    const own = parent.child(anyLock + randomUUID());
    const heartbeat = new Heartbeat(own);
    try {
      await heartbeat.start();
      const others = [...(await parent.list()).keys()]
        .filter((name) => name.startsWith(anyStaging) && name !== own.name && name !== folder.name)
        .map((name) => parent.child(name));
      const isLock = ({ name }: Place): boolean => name.startsWith(anyLock);
      const rivals = await Promise.all(others.filter(isLock).map((lock) => liveOwners(lock, undefined, DEAD_AFTER_MS)));
      if (rivals.flat().length === 0) return await work(others.filter((other) => !isLock(other)));
    } finally {
      await heartbeat.stop().catch(() => {});
      // Servers with real folders go on listing an empty one.
      await own.remove().catch(() => {});
    }
    // Two that stepped back for each other should not meet again.
    await sleep(wait * (0.5 + Math.random()));
  }
}
