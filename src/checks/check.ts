// What a check is, and what it is given.
import type { ReadOptions } from "../engine/read.ts";
import type { Entry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import type { Findings } from "./findings.ts";

/** How much a check reads, cheapest first. */
export const COSTS = ["index", "small-reads", "all-data"] as const;
export type Cost = (typeof COSTS)[number];

/** The most that a small read takes of a tensor or a file. Norms, biases and routers are under this. */
export const SMALL_BYTES = 2 ** 18;

/** Entries as a file stores them, which may be more than the checkpoint's logical view shows. */
export type StoredView = Pick<Snapshot, "origin" | "entries">;

export interface Subject {
  readonly snapshot: Snapshot;
  /** The snapshot's origin. */
  readonly place: Place;
  /** The most that the checks may read. */
  readonly cost: Cost;
  /** The entries that a job is about to read. Without them, the checkpoint is judged with all its files. */
  readonly wanted?: readonly Entry[];
  /** Whether "all-data" includes the search for NaN and infinity. */
  readonly values: boolean;
  readonly views: readonly StoredView[];
  readonly reading: ReadOptions;
}

export interface Check {
  /** The least at which it can find anything. */
  readonly cost: Cost;
  /** Set if a job that reads the entries meets this damage itself, or is not concerned by it. */
  readonly skipInJobs?: boolean;
  run(subject: Subject, findings: Findings): void | Promise<void>;
}
