// A run folder's tracker is staged with its step, and moves once the step is in place.
import type { Place } from "../place.ts";
import { type StagingFolder, syncFolders } from "./files.ts";
import { readJson } from "./owners.ts";

/** A small file beside the target, which points at it. */
export interface Tracker {
  readonly name: string;
  readonly text: string;
  /** A file that some trainer goes by instead, if it is there. With no `bytes` it is removed. */
  readonly second?: { readonly name: string; readonly bytes?: Uint8Array };
}

interface Move {
  readonly version: 1;
  readonly name: string;
  /** What it said before, if it was there. */
  readonly replaces?: string;
  readonly second?: { readonly name: string; readonly isRemoved: boolean };
}

const [DRAFT, SECOND_DRAFT, MOVE] = ["tracker", "second-tracker", "tracker.json"];

async function textOf(file: Place): Promise<string | undefined> {
  return (await file.stat()) && file.readText();
}

export async function stageTracker({ target, folder, sync }: StagingFolder, tracker: Tracker): Promise<Move> {
  const { name, text, second } = tracker;
  const move: Move = {
    version: 1,
    name,
    replaces: await textOf(target.parent.child(name)),
    second: second && { name: second.name, isRemoved: !second.bytes },
  };
  if (second?.bytes) await folder.child(SECOND_DRAFT).write(second.bytes, { sync });
  await folder.child(DRAFT).write(text, { sync });
  await folder.child(MOVE).write(JSON.stringify(move), { sync });
  return move;
}

/** The second goes first. The other's draft then shows that work is left, and `prune` spares the steps of both. */
export async function moveTracker(staging: StagingFolder, { name, second }: Move): Promise<void> {
  const { target, folder } = staging;
  if (second) {
    const [draft, file] = [folder.child(SECOND_DRAFT), target.parent.child(second.name)];
    if (await (second.isRemoved ? file : draft).stat()) {
      await (second.isRemoved ? file.remove() : target.storage.rename(draft.path, file.path));
      await syncFolders(staging, target.parent);
    }
  }
  await target.storage.rename(folder.child(DRAFT).path, target.parent.child(name).path);
  await syncFolders(staging, target.parent);
}

/** For a writer that put its step in place and died. A tracker that has moved on since is left alone. */
export async function moveForgottenTracker(staging: StagingFolder): Promise<void> {
  const { target, folder } = staging;
  const move = await readJson<Move>(folder.child(MOVE));
  if (!move || !(await folder.child(DRAFT).stat())) return;
  if ((await textOf(target.parent.child(move.name))) === move.replaces) await moveTracker(staging, move);
}
