// Checkpoints in which every rank wrote a torch.save file of its own.

import { consecutiveRuns } from "../collections.ts";
import { mapConcurrently } from "../concurrency.ts";
import type { PyValue } from "../encodings/pickle/values.ts";
import { pickle } from "../encodings/pickle/write.ts";
import { RestitchError } from "../errors.ts";
import { MAX_RANKS } from "../limits.ts";
import { readScalars } from "../state/scalars.ts";
import { tensorsIn } from "../state/tensors-only.ts";
import { mixedSteps } from "./mixed-steps.ts";
import type { ListedFolder } from "./reader.ts";
import { readTorchFile } from "./torch/read.ts";

/** The name of each rank's file. If any is absent, the error names the ranks. */
export function rankFileNames(
  { folder, listing }: ListedFolder,
  ranks: number,
  nameOf: (rank: number) => string,
): string[] {
  if (!Number.isInteger(ranks) || ranks < 1 || ranks > MAX_RANKS)
    throw new RestitchError("damaged", `it claims to come from ${ranks} ranks`, { file: folder.path });
  const names = Array.from({ length: ranks }, (_, rank) => nameOf(rank));
  const missing = [...names.keys()].filter((rank) => !listing.has(names[rank]));
  if (missing.length === 0) return names;
  const runs = consecutiveRuns(missing).map((run) => run.join("-"));
  const which = missing.length === 1 ? `rank ${missing[0]} of ${ranks} is` : `ranks ${runs.join(", ")} of ${ranks} are`;
  throw new RestitchError("damaged", `${which} missing: there is no ${names[missing[0]]}`, {
    file: folder.path,
    hint: "If each node saved to its own disk, give every node's folder",
  });
}

export async function readSaved({ folder, listing, options }: ListedFolder, name: string): Promise<PyValue> {
  return readTorchFile(await folder.child(name).open(listing.get(name)), { check: options.check });
}

export function readAllSaved(source: ListedFolder, names: readonly string[]): Promise<PyValue[]> {
  return mapConcurrently(names, (name) => readSaved(source, name));
}

/** Whether the ranks saved one and the same object, with no tensor in it. */
export function areEqualObjects(values: readonly PyValue[]): boolean {
  if (values.some((value) => tensorsIn(value).length > 0)) return false;
  const first = pickle(values[0]);
  return values.every((value) => pickle(value).equals(first));
}

/** The optimizer step that the ranks recorded. Ranks that disagree were not saved together. */
export async function agreedStep(steps: readonly (PyValue | undefined)[]): Promise<number | undefined> {
  const numbers = await readScalars(steps, "step");
  const first = numbers.findIndex((step) => step !== undefined);
  const other = numbers.findIndex((step) => step !== undefined && step !== numbers[first]);
  if (other < 0) return numbers[first];
  const reason = `the optimizer of rank ${first} is at step ${numbers[first]}, and that of rank ${other} at ${numbers[other]}`;
  throw mixedSteps(reason);
}
