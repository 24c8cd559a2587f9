import { examples } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import { type Iteration, TRACKER_FILE } from "../formats/run-folder.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import type { Place } from "../storage/place.ts";
import type { Findings } from "./findings.ts";
import { type Judgement, judgeStep } from "./judge.ts";

const order = (iteration: Iteration): number => (iteration === "release" ? -1 : iteration);

/** Call it once the tracker's step has been checked. Later steps are no damage, complete or not: one may be being written. */
export async function checkTracker(run: Place, findings: Findings): Promise<void> {
  const { steps, tracker, listing } = await readRunFolder(run);
  // DeepSpeed's tags are free text, and its reader has checked that this one is there.
  if (!tracker || (steps.size === 0 && !listing.has(TRACKER_FILE))) return;
  const current = await tracker
    .read()
    .catch((error) => (error.code === "unsupported" ? undefined : findings.catch(error, "tracker")));
  if (current === undefined) return;
  const later = [...steps].filter(([iteration]) => order(iteration) > order(current)).map(([, name]) => name);
  if (later.length > 0) findings.unchecked.add(`steps after the tracker's: ${examples(later)}`);
  if (!findings.found.some(({ kind }) => ["unreadable", "coverage"].includes(kind))) return;

  const name = steps.get(current);
  const judge = (folder: string): Promise<Judgement | undefined> =>
    judgeStep(run.child(folder), { cost: "index" }).catch((error) => {
      if (!(error instanceof RestitchError)) throw error;
      return undefined;
    });
  if (name !== undefined && !(await judge(name))?.fault) return;
  findings.add({
    kind: "tracker",
    reason: `the tracker names iteration ${current}, which is ${name === undefined ? "missing" : "unfinished or incomplete"}`,
    file: tracker.file.path,
    hint: "`restitch latest` finds the newest complete step",
  });
}
