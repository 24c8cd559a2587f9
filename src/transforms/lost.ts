import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { tensorsIn } from "../state/tensors-only.ts";
import { Footprint } from "../tensor/footprint.ts";

/** Holds every transform to the rule that a tensor is either passed on or reported. Names change, so elements count. */
export function assertNothingLost(source: Snapshot, result: Snapshot, report: Report): void {
  const values = [...result.entries.map(({ value }) => value), ...report.omittedValues];
  const accounted = new Footprint(values.flatMap(tensorsIn));
  // Counters are rightly joined, or turned into plain numbers.
  const lost = source.entries.filter(isTensorEntry).find(({ value }) => value.count > 1 && !accounted.meets(value));
  if (!lost) return;
  const details = { file: source.origin, tensor: lost.name, hint: `Leave it out with ${option("exclude")}` };
  throw new RestitchError("unsupported", "the conversion would lose it", details);
}
