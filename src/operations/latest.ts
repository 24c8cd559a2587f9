import type { VerifyOptions } from "../checks/verify.ts";
import { locateSource } from "../formats/locate-source.ts";
import { type LatestResult, newestCompleteStep, openRun } from "../runs/steps.ts";

export type { ExplainedStep, LatestResult, RunStep } from "../runs/steps.ts";

/** Options of {@link latest}. */
export interface LatestOptions extends Omit<VerifyOptions, "iteration"> {
  /** Read each candidate in full, and take only one that passes {@link verify}. `values: true` implies it. */
  verify?: boolean;
}

/**
 * Finds the newest step of a run folder that is complete, whatever the tracker says.
 *
 * @example
 * ```ts
 * const { path, skipped } = await latest("runs/llama");
 * ```
 */
export async function latest(path: string, options: LatestOptions = {}): Promise<LatestResult> {
  const cost = options.verify || options.values ? "all-data" : "small-reads";
  return newestCompleteStep(await openRun(await locateSource(path)), { ...options, cost });
}
