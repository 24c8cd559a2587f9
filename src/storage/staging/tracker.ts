// A run folder's tracker is staged with its step, and moves once the step is in place.
import type { Place } from "../place.ts";
import { type StagingFolder, syncFolders } from "./files.ts";
import { readJson } from "./owners.ts";

/** A small file beside the target, which points at it. */
export interface Tracker {
  readonly name: string;
  readonly text: string;
}

interface Move {
  readonly version: 1;
  readonly name: string;
  /** What it said before, if it was there. */
  readonly replaces?: string;
}

const [DRAFT, MOVE] = ["tracker", "tracker.json"];

async function textOf(file: Place): Promise<string | undefined> {
  return (await file.stat()) && file.readText();
}

export async function stageTracker({ target, folder, sync }: StagingFolder, { name, text }: Tracker): Promise<void> {
  const move: Move = { version: 1, name, replaces: await textOf(target.parent.child(name)) };
  await folder.child(DRAFT).write(text, { sync });
  await folder.child(MOVE).write(JSON.stringify(move), { sync });
}

export async function moveTracker(staging: StagingFolder, name: string): Promise<void> {
  const { target, folder } = staging;
  await target.storage.rename(folder.child(DRAFT).path, target.parent.child(name).path);
  await syncFolders(staging, target.parent);
}

/** For a writer that put its step in place and died. A tracker that has moved on since is left alone. */
export async function moveForgottenTracker(staging: StagingFolder): Promise<void> {
  const { target, folder } = staging;
  const move = await readJson<Move>(folder.child(MOVE));
  if (!move || !(await folder.child(DRAFT).stat())) return;
  if ((await textOf(target.parent.child(move.name))) === move.replaces) await moveTracker(staging, move.name);
}
