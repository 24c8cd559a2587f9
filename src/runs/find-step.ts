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

/** The checkpoint for a load, which must be complete. */
export async function findStep(
  place: Place,
  { iteration, fallback, finetune }: { iteration?: Iteration; fallback?: boolean; finetune?: boolean },
  open = openSnapshot,
): Promise<Snapshot> {
  const run = await readRunFolder(place);
  try {
    const snapshot = await openCheckpoint(place, { iteration }, open);
    // A fine-tune starts its own optimizer, so the stored one's settings need not be sound.
    const entries = snapshot.entries.filter(({ role }) => !finetune || role?.kind !== "optimizer" || role.parameter);
    const { fault } = await judgeStep(place, { open: async () => ({ ...snapshot, entries }), parts: [] });
    if (fault) throw fault;
    return snapshot;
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
