// Decides which step of a run folder a command means. Every command loads this, so the checks load only when needed.
import { openSnapshot } from "../formats/open.ts";
import type { ReadOptions } from "../formats/reader.ts";
import { FORMATS } from "../formats/registry.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { type RunFolder, readRunFolder } from "../formats/run-steps.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";

/** What to open `place` with. No iteration means the tracker's step, or a checkpoint that is no run folder. */
export interface ChosenStep {
  readonly iteration?: Iteration;
  readonly warnings: readonly string[];
}

/** In a run folder with no tracker, the newest complete step. If there is none, the newest: opening it shows why. */
export async function chooseStep(place: Place, iteration?: Iteration, open = openSnapshot): Promise<ChosenStep> {
  const run = iteration === undefined ? await readRunFolder(place) : undefined;
  if (!run || !leavesChoice(run)) return { iteration, warnings: [] };
  const { assertOneLayout, newestCompleteStep } = await import("./steps.ts");
  assertOneLayout(run);
  const newest = [...run.steps.keys()].at(-1);
  if (run.steps.size === 1) return { iteration: newest, warnings: [] };
  const complete = await newestCompleteStep(run, { open, orUnknown: true });
  if (complete.iteration === undefined) return { iteration: newest, warnings: ["no step of the run is complete"] };
  const warnings = complete.skipped.map(
    (step) => `iteration ${complete.iteration} was taken, since ${step.iteration} is not complete: ${step.reason}`,
  );
  return { iteration: complete.iteration, warnings };
}

/** Whether nothing in the folder says which of its steps is meant. */
export function leavesChoice(run: RunFolder): boolean {
  return !run.tracker && hasNumberedSteps(run) && !isCheckpointItself(run);
}

function hasNumberedSteps({ steps }: RunFolder): boolean {
  return [...steps.keys()].some((iteration) => iteration !== "release");
}

/** A Trainer saves the final model beside its steps. */
function isCheckpointItself({ listing }: RunFolder): boolean {
  const files = new Map([...listing].filter(([, { kind }]) => kind === "file"));
  return FORMATS.some(({ folder }) => folder?.recognizes(files));
}

/** The checkpoint at a path that a user gave: a file, a checkpoint folder, or the chosen step of a run folder. */
export async function openCheckpoint(place: Place, options: ReadOptions = {}, open = openSnapshot): Promise<Snapshot> {
  const { iteration, warnings } = await chooseStep(place, options.iteration, open);
  return withWarnings(await open(place, { ...options, iteration }), warnings);
}

export function withWarnings(snapshot: Snapshot, warnings: readonly string[]): Snapshot {
  return { ...snapshot, warnings: [...warnings, ...(snapshot.warnings ?? [])] };
}
