import { RestitchError } from "../../errors.ts";
import { type Iteration, readTracker, stepsIn, TRACKER_FILE } from "../../formats/run-folder.ts";
import { examineStep, type StepStatus } from "../../frameworks/whole-steps.ts";
import type { Place } from "../../storage/place.ts";
import { examples, type Findings } from "./findings.ts";

const order = (iteration: Iteration): number => (iteration === "release" ? -1 : iteration);

/** Call it once the tracker's step has been checked. Later steps are no damage, whole or not: one may be being written. */
export async function checkTracker(run: Place, findings: Findings): Promise<void> {
  const tracker = run.child(TRACKER_FILE);
  if ((await run.stat())?.kind !== "folder" || !(await tracker.stat())) return;
  const current = await readTracker(run).catch((error) => findings.catch(error, "tracker"));
  if (current === undefined) return;
  const steps = stepsIn(await run.list());
  const later = [...steps].filter(([iteration]) => order(iteration) > order(current)).map(([, name]) => name);
  if (later.length > 0) findings.unchecked.add(`steps after the tracker's: ${examples(later)}`);
  if (findings.found.length === 0) return;

  const name = steps.get(current);
  const examine = (folder: string): Promise<StepStatus | undefined> =>
    examineStep(run.child(folder), current).catch((error) => {
      if (!(error instanceof RestitchError)) throw error;
      return undefined;
    });
  if (name !== undefined && !(await examine(name))?.fault) return;
  findings.add({
    kind: "tracker",
    reason: `the tracker names iteration ${current}, which is ${name === undefined ? "missing" : "unfinished or incomplete"}`,
    file: tracker.path,
    hint: "`restitch latest` finds the newest whole step",
  });
}
