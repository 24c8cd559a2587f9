import { abridged, consecutiveRuns } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";

/** `0, 2 to 5, 9` */
function formatRanks(ranks: readonly number[]): string {
  return consecutiveRuns(ranks)
    .map((run) => run.join(run[1] > run[0] + 1 ? " to " : ", "))
    .join(", ");
}

/** One error for all the absent `files`, so that whoever gathers them from the nodes need do so only once. */
export function missingRanks(
  folder: Place,
  files: readonly string[],
  rankOf: (file: string) => string | undefined,
): RestitchError {
  const ranks = [...new Set(files.flatMap((file) => rankOf(file) ?? []).map(Number))].sort((a, b) => a - b);
  const owners = ranks.length === 0 ? "" : ` of rank${ranks.length > 1 ? "s" : ""} ${formatRanks(ranks)}`;
  const names = abridged(files.toSorted(), 4);
  const reason = files.length === 1 ? `the file${owners} is missing` : `the files${owners} are missing`;
  return new RestitchError("damaged", `${reason} (${names})`, {
    file: folder.path,
    hint: "If the checkpoint is spread over several nodes, give all their folders to convert",
  });
}

/** One rank's shards can be listed, and not taken for the tensors that they are cut from. */
export function asOneRank(snapshot: Snapshot, hint: string): Snapshot {
  const reason = "it holds one rank's shards, and not the tensors that they are cut from";
  const failure = (): RestitchError => new RestitchError("invalid", reason, { file: snapshot.origin, hint });
  return { ...snapshot, warnings: [reason], checks: [{ guards: snapshot.entries.map(({ name }) => name), failure }] };
}
