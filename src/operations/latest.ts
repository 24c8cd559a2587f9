import { findingAsError } from "../checks/findings.ts";
import { checkpointsOfStep, faultOfStep } from "../checks/step-status.ts";
import { type VerifyOptions, verifyPlace } from "../checks/verify.ts";
import { stepsOfRun } from "../formats/run-steps.ts";
import { locate } from "../storage/locate.ts";

/** Options of {@link latest}. */
export interface LatestOptions extends Omit<VerifyOptions, "iteration"> {
  /** Read each candidate in full, and take only one that passes {@link verify}. `values` implies it. */
  verify?: boolean;
}

/** A step of a run folder. */
export interface RunStep {
  /** Its number, or `release`. */
  readonly iteration: number | "release";
  /** Its folder. */
  readonly path: string;
}

/** A step, and why a job treated it as it did. */
export interface ExplainedStep extends RunStep {
  /** Why it was passed over, or kept. */
  readonly reason: string;
}

/** What {@link latest} found. `iteration` and `path` are missing if no step is whole. */
export interface LatestResult extends Partial<RunStep> {
  /** The newer steps that are not whole, newest first. */
  readonly skipped: readonly ExplainedStep[];
}

/**
 * Finds the newest step of a run folder that is whole, whatever the tracker says.
 *
 * @example
 * ```ts
 * const { path, skipped } = await latest("runs/llama");
 * ```
 */
export async function latest(run: string, options: LatestOptions = {}): Promise<LatestResult> {
  const folder = await locate(run);
  const skipped: ExplainedStep[] = [];
  for (const [iteration, name] of [...(await stepsOfRun(folder))].reverse()) {
    const step = folder.child(name);
    let fault = await faultOfStep(step, iteration, options.signal);
    for (const checkpoint of options.verify || options.values ? await checkpointsOfStep(step) : []) {
      if (fault) break;
      const [finding] = (await verifyPlace(checkpoint, options)).findings;
      fault = finding && findingAsError(finding);
    }
    if (!fault) return { iteration, path: step.path, skipped };
    skipped.push({ iteration, path: step.path, reason: fault.message });
  }
  return { skipped };
}
