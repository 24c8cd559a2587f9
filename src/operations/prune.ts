import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { assertRetention, type PruneResult, removeOldSteps } from "../runs/retention.ts";
import { openRun } from "../runs/steps.ts";
import { finishRemovals } from "../storage/staging/staging.ts";

export type { PruneResult };

/** Options of {@link prune}. */
export interface PruneOptions extends Resources {
  /** Keep this many complete steps, counting back from the tracker's. */
  keep: number;
  /** Also keep each step whose iteration is a multiple of this. */
  keepEvery?: number;
  /** Whether a kept step must pass `verify` before any other goes. The default is true. */
  check?: boolean;
  /** Say what would be removed, and remove nothing. */
  dryRun?: boolean;
  /** Stops before the next step is removed. */
  signal?: AbortSignal;
  /** Called as bytes are read. */
  onProgress?: (progress: Progress) => void;
}

/**
 * Removes old steps of a run folder, once a kept step has passed `verify`. It spares the tracker's step and later
 * ones, `release`, and any step that is linked to, write-protected, being written, or holds a file of the user's.
 *
 * @example
 * ```ts
 * await prune("runs/llama", { keep: 3, keepEvery: 1000 });
 * ```
 */
export async function prune(path: string, options: PruneOptions): Promise<PruneResult> {
  if (options.keep === undefined) throw new RestitchError("invalid", "keep must say how many steps stay");
  assertRetention(options);
  const place = await locateSource(path);
  if (!options.dryRun) await finishRemovals(place);
  const run = await openRun(place);
  const { failures, ...result } = await removeOldSteps(run, { ...options, current: await run.tracker?.read() });
  if (failures.length > 0) throw failures[0];
  return result;
}
