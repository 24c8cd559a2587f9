// Finds a step that a killed job was saving over. A load leaves the clearing up to the next save.
import { judgeStep } from "../../checks/judge.ts";
import { type Iteration, stepFolderName } from "../../formats/run-folder.ts";
import { readRunFolder } from "../../formats/run-steps.ts";
import type { Place } from "../../storage/place.ts";
import { isStagingName, parseStagingName } from "../../storage/staging/files.ts";
import { clear, findDisplaced, stagingFoldersOf } from "../../storage/staging/leftovers.ts";

export interface DisplacedStep {
  readonly iteration: Iteration;
  /** Leads from the run folder to the step's files. */
  readonly below: string;
}

/** Where the chosen step lies, or else the tracker's, if a save moved it aside and did not get to replace it. */
export async function findDisplacedStep(run: Place, chosen?: Iteration): Promise<DisplacedStep | undefined> {
  const { listing, tracker } = await readRunFolder(run);
  const staged = [...listing.keys()].filter(isStagingName).map((name) => parseStagingName(name).targetName);
  if (staged.length === 0) return undefined;
  // A damaged tracker is for the load to report.
  const iteration = chosen ?? (await tracker?.read().catch(() => undefined));
  if (iteration === undefined || !staged.includes(stepFolderName(iteration))) return undefined;
  const step = run.child(stepFolderName(iteration));
  if (run.storage.uploads) {
    // An object store cannot move a step aside. The only complete copy is then the one that the save has uploaded.
    if ((await judgeStep(step, { cost: "index" })).fault)
      await clear(await stagingFoldersOf(step), { target: step, keep: () => true });
    return undefined;
  }
  const displaced = (await step.stat()) ? undefined : await findDisplaced(step);
  return displaced && { iteration, below: displaced.path.slice(run.path.length) };
}
