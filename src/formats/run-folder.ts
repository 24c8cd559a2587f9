// A run folder holds a folder for each saved step, and a tracker file that names the current one.
import { RestitchError } from "../errors.ts";
import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";

export const TRACKER_FILE = "latest_checkpointed_iteration.txt";

/** A count of steps, or `release` for weights to start from. */
export type Iteration = number | "release";

const STEP_FOLDER = /^(?:iter_|global_step_)(\d+)$/;

export function stepFolderName(iteration: Iteration): string {
  return iteration === "release" ? iteration : `iter_${String(iteration).padStart(7, "0")}`;
}

export function iterationOf(folderName: string): Iteration | undefined {
  if (folderName === "release") return folderName;
  const digits = STEP_FOLDER.exec(folderName)?.[1];
  return digits === undefined ? undefined : Number(digits);
}

/** The folder name of each step, oldest first, with `release` as the oldest. */
export function stepsIn(listing: ReadonlyMap<string, FileInfo>): Map<Iteration, string> {
  const steps = [...listing].flatMap(([name, { kind }]) => {
    const iteration = kind === "folder" ? iterationOf(name) : undefined;
    return iteration === undefined ? [] : [[iteration, name] as const];
  });
  const order = (iteration: Iteration): number => (iteration === "release" ? -1 : iteration);
  return new Map(steps.sort(([a], [b]) => order(a) - order(b)));
}

export async function readTracker(run: Place): Promise<Iteration> {
  const tracker = run.child(TRACKER_FILE);
  const text = (await tracker.readText()).trim();
  if (text === "release") return text;
  // What Python's int() takes.
  if (/^\+?\d+(_\d+)*$/.test(text)) return Number(text.replaceAll("_", ""));
  throw new RestitchError("damaged", `it holds ${JSON.stringify(text.slice(0, 40))}, not an iteration or "release"`, {
    file: tracker.path,
    hint: "Choose a step with --iteration",
  });
}
