// Which steps of a run folder are old enough to go.
import { RestitchError } from "../errors.ts";
import type { Iteration } from "../formats/run-folder.ts";

/** Which steps of a run to keep. The `release` step, the tracker's, and any later than the tracker's always stay. */
export interface Retention {
  /** Keep this many of the newest whole steps, and remove older ones. By default nothing is removed. */
  keep?: number;
  /** Also keep each step whose iteration is a multiple of this. */
  keepEvery?: number;
}

export function assertRetention({ keep, keepEvery }: Retention): void {
  for (const [name, value] of Object.entries({ keep, keepEvery })) {
    if (value === undefined || (Number.isSafeInteger(value) && value >= 1)) continue;
    throw new RestitchError("invalid", `${name} must be a whole number from 1, not ${value}`);
  }
  if (keep === undefined && keepEvery !== undefined) {
    throw new RestitchError("invalid", "keepEvery means nothing without keep, since no step is removed then");
  }
}

/**
 * The steps to remove, oldest first. `current` is the tracker's. An unfinished step takes no whole one's place, and
 * `isWhole` is asked only where its answer could save a step.
 */
export async function expiredSteps(
  steps: Iterable<Iteration>,
  current: Iteration,
  { keep = Number.POSITIVE_INFINITY, keepEvery }: Retention,
  isWhole: (iteration: number) => Promise<boolean>,
): Promise<number[]> {
  if (current === "release") return [];
  const older = [...steps].filter((step): step is number => step !== "release" && step <= current);
  older.sort((a, b) => a - b);
  for (let wanted = keep; wanted > 0; ) {
    if (older.length <= wanted) return [];
    if (await isWhole(older.pop() as number)) wanted--;
  }
  return older.filter((step) => keepEvery === undefined || step % keepEvery !== 0);
}
