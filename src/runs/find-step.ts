// Decides, on one rank, which checkpoint a load means.

import { assertWhole, newestWholeStep } from "../checks/whole-steps.ts";
import { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import { type Iteration, readTracker, stepFolderName, stepsIn, TRACKER_FILE } from "../formats/run-folder.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";

export interface StepChoice {
  iteration?: Iteration;
  fallback?: boolean;
}

/** Whether a load would have something to go by. A tracker counts even if it is damaged: that is for the load to say. */
export async function hasSteps(run: Place, open = openSnapshot): Promise<boolean> {
  if ((await run.stat())?.kind !== "folder") return false;
  return (await run.list()).has(TRACKER_FILE) || (await newestWholeStep(run, open)) !== undefined;
}

/** The chosen step of a run folder, or whatever other checkpoint is at `place`. */
export async function findStep(
  place: Place,
  { iteration, fallback }: StepChoice,
  open = openSnapshot,
): Promise<Snapshot> {
  const listing = (await place.stat())?.kind === "folder" ? await place.list() : new Map();
  const isTracked = listing.has(TRACKER_FILE);
  if (iteration !== undefined || (!isTracked && stepsIn(listing).size === 0)) return open(place, { iteration });

  const newest = async (): Promise<Snapshot | undefined> => {
    const step = await newestWholeStep(place, open);
    return step && open(place, { iteration: step.iteration });
  };
  // A job that is killed in its first save can leave a whole step and no tracker.
  if (!isTracked) return (await newest()) ?? open(place);
  let tracked: Iteration | undefined;
  try {
    tracked = await readTracker(place);
    const snapshot = await open(place, { iteration: tracked });
    assertWhole(snapshot);
    return snapshot;
  } catch (error) {
    if (!(error instanceof RestitchError) || !["damaged", "not-found"].includes(error.code)) throw error;
    const fault =
      tracked === undefined ? "the tracker is damaged" : `iteration ${tracked}, the tracker's, is unfinished`;
    const whole = await newest();
    const name = whole && stepFolderName(whole.iteration as Iteration);
    if (whole && fallback) {
      return { ...whole, warnings: [`${fault}, so ${name} was loaded: ${error.reason}`, ...(whole.warnings ?? [])] };
    }
    throw new RestitchError("damaged", `${fault}: ${error.reason}`, {
      file: error.file,
      tensor: error.tensor,
      hint: name ? `The newest whole step is ${name}: pass fallback: true to load it` : "No other step is whole",
    });
  }
}
