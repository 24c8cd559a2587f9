// Whether every element is stored: files present and long enough, items well formed, pieces that tile the shape.
import type { Slot } from "../engine/plan.ts";
import { type Box, formatShape } from "../tensor/box.ts";
import { findCoverFault, groupReplicas } from "../tensor/cover.ts";
import type { Findings } from "./findings.ts";
import { damageOf } from "./pieces.ts";

/** Each gap costs a pass over the pieces. */
const MAX_GAPS = 64;

export function checkPieces({ name, tensor }: Slot, findings: Findings, { onlyNew = false } = {}): void {
  for (const piece of tensor.pieces) {
    const damage = damageOf(piece);
    if (damage && !(onlyNew && findings.has(damage))) findings.addError("unreadable", damage, name, piece);
  }
}

export function checkCoverage({ name, tensor: { shape, pieces } }: Slot, findings: Findings): void {
  const boxes: Box[] = groupReplicas(shape, pieces).map(([first]) => first);
  for (let gaps = 0; gaps < MAX_GAPS; gaps++) {
    const fault = findCoverFault(shape, boxes);
    if (!fault) return;
    const isGap = fault.kind === "gap";
    findings.add({
      kind: "coverage",
      reason: `${isGap ? "no stored piece covers this gap in" : "stored pieces overlap in this part of"} shape ${formatShape(shape)}`,
      tensor: name,
      region: fault.region,
      hint: isGap ? "A rank's part may be missing from the checkpoint" : "Files from different saves may be mixed",
    });
    if (!isGap) return;
    boxes.push(fault.region);
  }
  findings.unchecked.add(`${name} was not searched for more than ${MAX_GAPS} gaps`);
}
