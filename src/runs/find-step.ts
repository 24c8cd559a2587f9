// Decides, on one rank, which checkpoint a load means.
import { isDamage } from "../checks/findings.ts";
import { judgeStep } from "../checks/judge.ts";
import { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import { openCheckpoint, withWarnings } from "./choose-step.ts";
import { newestCompleteStep } from "./steps.ts";

/** Whether a load would have something to go by. A tracker counts even if it is damaged: that is for the load to say. */
export async function hasSteps(place: Place, open = openSnapshot): Promise<boolean> {
  const run = await readRunFolder(place);
  return run.tracker !== undefined || (await newestCompleteStep(run, { open })).path !== undefined;
}

interface StepChoice {
  readonly iteration?: Iteration;
  readonly fallback?: boolean;
  readonly finetune?: boolean;
  /** Set by a load that runs the snapshot's checks on what it takes, and so can do with sound weights alone. */
  readonly mayLeaveOptimizer?: boolean;
}

/** Throws unless the weights are sound and all is from one save. Gives what is wrong with the optimizer alone. */
export async function judgeForLoad(place: Place, snapshot: Snapshot): Promise<RestitchError | undefined> {
  const faultOf = async (view: Snapshot) => (await judgeStep(place, { open: async () => view, parts: [] })).fault;
  const fault = await faultOf(snapshot);
  if (!fault) return undefined;
  // Each parameter's state stays, since its steps show a mix of two saves.
  const entries = snapshot.entries.filter(({ role }) => role?.kind !== "optimizer" || role.parameter);
  const inWeights = await faultOf({ ...snapshot, entries, checks: snapshot.checks && [] });
  if (inWeights) throw inWeights;
  return fault;
}

/** A load that takes any of the optimizer will throw `fault`. */
export function withOptimizerFault(snapshot: Snapshot, fault: RestitchError | undefined): Snapshot {
  if (!fault) return snapshot;
  const guards = snapshot.entries.filter(({ role }) => role?.kind === "optimizer").map(({ name }) => name);
  return { ...snapshot, checks: [...(snapshot.checks ?? []), { guards, failure: () => fault }] };
}

/** The checkpoint for a load, which must be complete. */
export async function findStep(
  place: Place,
  { iteration, fallback, finetune, mayLeaveOptimizer }: StepChoice,
  open = openSnapshot,
): Promise<Snapshot> {
  const run = await readRunFolder(place);
  try {
    const snapshot = await openCheckpoint(place, { iteration }, open);
    const fault = await judgeForLoad(place, snapshot);
    if (finetune) return snapshot;
    // With an older step to fall back to, a job that may want the optimizer takes that one.
    if (fault && (fallback || !mayLeaveOptimizer)) throw fault;
    return withOptimizerFault(snapshot, fault);
  } catch (error) {
    if (!isDamage(error) || !run.tracker || iteration !== undefined) throw error;
    const tracked = await run.tracker.read().catch(() => undefined);
    const fault =
      tracked === undefined ? "the tracker is damaged" : `iteration ${tracked}, the tracker's, is not complete`;
    const other = (await newestCompleteStep(run, { open })).iteration;
    const name = other === undefined ? undefined : run.steps.get(other);
    if (name && fallback) {
      const warning = `${fault}, so ${name} was loaded: ${error.reason}`;
      return withWarnings(await open(place, { iteration: other }), [warning]);
    }
    throw new RestitchError("damaged", `${fault}: ${error.reason}`, {
      file: error.file,
      tensor: error.tensor,
      hint: name ? `The newest complete step is ${name}: pass fallback: true to load it` : "No other step is complete",
    });
  }
}
