// Finds the steps and the tracker of a run folder, whichever trainer wrote it.
import type { Place } from "../storage/place.ts";
import type { Listing } from "./reader.ts";
import { FORMATS } from "./registry.ts";
import { type Iteration, type RunLayout, STANDARD_LAYOUT, stepsNamed } from "./run-folder.ts";

/** A folder, seen as a run. Any other path has no steps and no tracker. */
export interface RunFolder {
  readonly place: Place;
  readonly listing: Listing;
  /** The folder name of each step, oldest first, with `release` as the oldest. */
  readonly steps: ReadonlyMap<Iteration, string>;
  readonly tracker?: { readonly file: Place; read(): Promise<Iteration> };
  /** A folder that is named as another trainer's step, where no tracker says which are the run's. */
  readonly otherStep?: string;
}

const LAYOUTS: readonly RunLayout[] = [
  STANDARD_LAYOUT,
  ...FORMATS.flatMap(({ run }) => run ?? []),
  // transformers' Trainer, torchtitan, and many training scripts. Their steps can be in any format.
  ...[/^checkpoint-(\d+)$/, /^step-(\d+)$/, /^step_(\d+)$/].map((pattern) => ({ steps: stepsNamed(pattern) })),
];

/** The steps all follow one layout, so that exports named `step_100` are not taken for steps beside `iter_0000100`. */
export async function readRunFolder(place: Place, known?: Listing): Promise<RunFolder> {
  const listing: Listing = known ?? (await place.listIfFolder());
  const found = await Promise.all(
    LAYOUTS.map(async ({ steps, tracker }) => {
      const name = tracker?.names.find((each) => listing.get(each)?.kind === "file");
      const file = name && place.child(name);
      return {
        numbered: (await steps(listing, place)).sort(([a], [b]) => a - b),
        tracker: tracker && file ? { file, read: () => tracker.read(file) } : undefined,
      };
    }),
  );
  const used = found.filter(({ numbered }) => numbered.length > 0);
  const chosen = used.find(({ tracker }) => tracker) ?? used.at(0);
  const release = listing.get("release")?.kind === "folder" ? [["release", "release"] as const] : [];
  return {
    place,
    listing,
    steps: new Map<Iteration, string>([...release, ...(chosen?.numbered ?? [])]),
    tracker: chosen?.tracker ?? found.find(({ tracker }) => tracker)?.tracker,
    otherStep: chosen?.tracker ? undefined : used.at(1)?.numbered[0][1],
  };
}
