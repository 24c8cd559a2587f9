// A run folder holds a folder for each saved step, and often a tracker: a file that names the current one.
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";

/** A count of steps, or `release` for weights to start from. */
export type Iteration = number | "release";

type Listing = ReadonlyMap<string, FileInfo>;

/** How one trainer arranges its run folder. */
export interface RunLayout {
  /** The iteration and folder name of each step, finished or not. Reading an unfinished one must show damage. */
  steps(listing: Listing, run: Place): Promise<[number, string][]>;
  readonly tracker?: {
    /** The first of these files that is there counts. */
    readonly names: readonly string[];
    read(file: Place): Promise<Iteration>;
  };
}

/** For steps that are told by their names. The first group of `pattern` is the iteration. */
export function stepsNamed(pattern: RegExp): RunLayout["steps"] {
  return async (listing) =>
    [...listing].flatMap(([name, { kind }]) => {
      const digits = kind === "folder" ? pattern.exec(name)?.[1] : undefined;
      return digits === undefined ? [] : [[Number(digits), name]];
    });
}

export const TRACKER_FILE = "latest_checkpointed_iteration.txt";
const STEP_FOLDER = /^(?:iter_|global_step_)(\d+)$/;

/** Megatron's layout, which verl follows and restitch writes. */
export const STANDARD_LAYOUT: RunLayout = {
  steps: stepsNamed(STEP_FOLDER),
  tracker: { names: [TRACKER_FILE], read: readTracker },
};

export function stepFolderName(iteration: Iteration): string {
  return iteration === "release" ? iteration : `iter_${String(iteration).padStart(7, "0")}`;
}

export function iterationOf(folderName: string): Iteration | undefined {
  if (folderName === "release") return folderName;
  const digits = STEP_FOLDER.exec(folderName)?.[1];
  return digits === undefined ? undefined : Number(digits);
}

async function readTracker(file: Place): Promise<Iteration> {
  const text = (await file.readText()).trim();
  if (text === "release") return text;
  // What Python's int() takes.
  if (/^\+?\d+(_\d+)*$/.test(text)) return Number(text.replaceAll("_", ""));
  throw new RestitchError("damaged", `it holds ${JSON.stringify(text.slice(0, 40))}, not an iteration or "release"`, {
    file: file.path,
    hint: `Choose a step with ${option("iteration")}`,
  });
}
