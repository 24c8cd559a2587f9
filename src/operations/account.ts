import { reachableFrom } from "../encodings/pickle/values.ts";
import type { Plan } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { rootOf, type Source } from "../tensor/source.ts";
import { Tensor } from "../tensor/tensor.ts";

/** Holds every writer to the rule that each tensor is either used or reported, and no damaged object is written. */
export function assertAccountedFor({ entries, origin }: Snapshot, plan: Plan, report: Report): void {
  const used = new Set<Source>();
  const use = ({ pieces }: Tensor): void => {
    for (const piece of pieces) {
      const root = rootOf(piece.source);
      if (root.kind === "stored" && root.bytes.inputs && !used.has(root)) root.bytes.inputs.forEach(use);
      used.add(root);
    }
  };
  for (const { covers } of plan) for (const { tensor } of covers.keys()) use(tensor);

  const omitted = new Set(report.omitted.map(({ name }) => name));
  for (const { name, value, damage } of entries) {
    if (omitted.has(name)) continue;
    if (damage) throw damage;
    for (const inner of reachableFrom(value)) {
      if (
        !(inner instanceof Tensor) ||
        inner.count === 0 ||
        inner.pieces.some(({ source }) => used.has(rootOf(source)))
      )
        continue;
      throw new RestitchError("unsupported", "the output format has no place for it", {
        file: origin,
        tensor: name,
        hint: "Leave it out with --exclude",
      });
    }
  }
}
