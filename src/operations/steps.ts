import { mapConcurrently } from "../concurrency.ts";
import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { type Alarm, findAlarms } from "../runs/alarms.ts";
import { examineStep, type StepState, trackedStep } from "../runs/states.ts";
import { measureSteps, STEPS_AT_ONCE, type TensorStatistics, weightsToMeasure } from "../runs/statistics.ts";
import { openRun } from "../runs/steps.ts";
import { matching } from "../state/patterns.ts";
import type { Snapshot } from "../state/snapshot.ts";

/** Options of {@link steps}. */
export interface StepsOptions extends Resources {
  /** Read every complete step's weights, or those that match these patterns, and give their statistics. */
  stats?: boolean | readonly string[];
  /** Whether `stats` checks stored checksums. The default is true. */
  check?: boolean;
  /** Stops the listing. */
  signal?: AbortSignal;
  /** Called as bytes are read, anew for each few steps. */
  onProgress?: (progress: Progress) => void;
}

/** A step of a run, as {@link steps} lists it. */
export interface ListedStep extends StepState {
  /** With `stats`, for a complete step. */
  readonly tensors?: readonly TensorStatistics[];
}

/** What {@link steps} found. */
export interface StepsResult {
  /** With `stats`: the steps and tensors that stand out, the likeliest cause of trouble first. */
  readonly alarms?: readonly Alarm[];
  /** Oldest first. */
  readonly steps: readonly ListedStep[];
}

/**
 * Lists the steps of a run folder, with the size, time and state of each.
 *
 * @example
 * ```ts
 * const { alarms } = await steps("runs/llama", { stats: true });
 * ```
 */
export async function steps(path: string, options: StepsOptions = {}): Promise<StepsResult> {
  const { stats, check = true, signal, memory, threads, onProgress } = options;
  const run = await openRun(await locateSource(path));
  const tracked = await trackedStep(run);
  const iterations = [...run.steps.keys()];
  if (!stats) {
    // A few at a time, since each holds its step's whole index.
    const list = async (it: (typeof iterations)[number]) => (await examineStep(run, it, tracked, { signal })).step;
    return { steps: await mapConcurrently(iterations, list, STEPS_AT_ONCE) };
  }

  const patterns = stats === true ? [] : stats;
  const reading = { signal, memory, threads, onProgress, checkShare: check ? 1 : Number.POSITIVE_INFINITY };
  const listed: ListedStep[] = [];
  let before: Snapshot | undefined;
  const measure = async (group: readonly { at: number; snapshot: Snapshot }[]): Promise<void> => {
    const snapshots = group.map(({ snapshot }) => snapshot);
    const found = await measureSteps(before, snapshots, patterns, reading);
    if (!(found instanceof RestitchError)) {
      for (const [index, { at }] of group.entries()) listed[at] = { ...listed[at], tensors: found[index] };
      before = snapshots.at(-1);
    } else if (group.length > 1) for (const one of group) await measure([one]);
    else if (before && found.file?.startsWith(`${before.origin}/`)) {
      // The trainer has removed the step before.
      before = undefined;
      await measure(group);
    } else listed[group[0].at] = { ...listed[group[0].at], state: "damaged", reason: found.message };
  };
  const waiting = [];
  for (const iteration of iterations) {
    const { step, snapshot } = await examineStep(run, iteration, tracked, { signal });
    const at = listed.push(step) - 1;
    if (!snapshot) continue;
    if (!before && waiting.length === 0) matching(weightsToMeasure(snapshot, []), patterns, snapshot.origin);
    if (waiting.push({ at, snapshot }) + (before ? 1 : 0) === STEPS_AT_ONCE) await measure(waiting.splice(0));
  }
  if (waiting.length > 0) await measure(waiting);
  return { alarms: findAlarms(listed), steps: listed };
}
