// The rule that a conversion loses nothing in silence: each tensor is either written or reported as left out.

import { type Plan, tensorsOf } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { tensorsIn } from "../state/tensors-only.ts";
import { Footprint } from "../tensor/footprint.ts";

/** Holds every writer to that rule, and writes no damaged object. */
export function assertAccountedFor({ entries, origin }: Snapshot, plan: Plan, report: Report): void {
  const written = new Footprint(tensorsOf(plan));
  const omitted = new Set(report.omitted.map(({ name }) => name));
  for (const { name, value, damage } of entries) {
    if (omitted.has(name)) continue;
    if (damage) throw damage;
    if (tensorsIn(value).every((tensor) => tensor.count === 0 || written.meets(tensor))) continue;
    const details = { file: origin, tensor: name, hint: `Leave it out with ${option("exclude")}` };
    throw new RestitchError("unsupported", "the output format has no place for it", details);
  }
}
