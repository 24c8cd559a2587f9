// Which steps of a run folder are whole. It reads indexes and file sizes, and no tensor data.
import { RestitchError } from "../errors.ts";
import { extraStateFile, extraStateRanks } from "../formats/extra-state.ts";
import { openSnapshot } from "../formats/open.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import { exactCover } from "../tensor/cover.ts";

/** A step, opened if it is whole, and otherwise with what is wrong with it. */
export type StepStatus = { readonly iteration: Iteration; readonly folder: Place } & (
  | { readonly snapshot: Snapshot; readonly fault?: undefined }
  | { readonly snapshot?: undefined; readonly fault: RestitchError }
);

/** Throws unless every object was read, every element lies in a file that is long enough, and no rank is skipped. */
export function assertWhole({ entries, origin, sideFiles, checks = [] }: Snapshot): void {
  for (const check of checks) {
    const failure = check.equal ? undefined : check.failure("");
    if (failure && failure.code !== "unsupported") throw failure;
  }
  for (const entry of entries) {
    if (entry.damage) throw entry.damage;
    if (isTensorEntry(entry)) exactCover(entry.value, entry.name, origin);
  }
  const skipped = extraStateRanks(sideFiles.keys()).findIndex((rank, index) => rank !== index);
  if (skipped >= 0) throw new RestitchError("damaged", `${extraStateFile(skipped)} is missing`, { file: origin });
}

/** A failure of the storage, or a format that is not understood, says nothing about the step, and so is thrown. */
export async function examineStep(folder: Place, iteration: Iteration, open = openSnapshot): Promise<StepStatus> {
  try {
    const snapshot = await open(folder);
    assertWhole(snapshot);
    return { iteration, folder, snapshot };
  } catch (fault) {
    if (!(fault instanceof RestitchError) || !["damaged", "not-found"].includes(fault.code)) throw fault;
    return { iteration, folder, fault };
  }
}
