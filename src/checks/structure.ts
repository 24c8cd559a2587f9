// Whether every element is stored: files present and long enough, items well formed, pieces that tile the shape.
import type { Slot } from "../engine/plan.ts";
import { openContainers } from "../engine/unpack.ts";
import { isUnreadSubclass } from "../formats/torch/tensors.ts";
import { type Box, formatShape } from "../tensor/box.ts";
import { findCoverFault, groupReplicas, isKnownCover } from "../tensor/cover.ts";
import { filesOf, isKnownSound, piecesIn, Tensor } from "../tensor/tensor.ts";
import type { Subject } from "./check.ts";
import { type Findings, isDamage } from "./findings.ts";
import { damageOf, fileOf, slotsOf } from "./pieces.ts";

/** Each gap costs a pass over the pieces. */
const MAX_GAPS = 64;

export async function checkStructure({ snapshot, views, cost }: Subject, findings: Findings): Promise<void> {
  for (const view of [snapshot, ...views]) {
    const isLogical = view === snapshot;
    const slots = slotsOf(view.entries);
    const tensors = slots.map(({ tensor }) => tensor);
    if (cost !== "index") await openContainers(cost === "all-data" ? tensors : onePieceOfEachFile(tensors));
    for (const { name, damage } of view.entries) {
      if (damage && isUnreadSubclass(damage)) findings.unchecked.add(damage.reason);
      else if (damage && (isLogical || !findings.has(damage))) findings.addError("unreadable", damage, name);
    }
    for (const slot of slots) {
      checkPieces(slot, findings, { onlyNew: !isLogical });
      if (isLogical) checkCoverage(slot, findings);
    }
  }
  // A part that the reader could not make sense of is damage, unless it only uses a feature that is not read.
  for (const check of snapshot.checks ?? []) {
    if (check.equal) continue;
    const error = check.failure("");
    findings.warnings.delete(error.message);
    const { reason } = error;
    if (isDamage(error)) findings.catch(error);
    else findings.unchecked.add(reason);
  }
}

/** A crash can leave a file of the right size and all zeros, which the header of any item in it shows. */
function onePieceOfEachFile(tensors: readonly Tensor[]): Tensor[] {
  const byFile = new Map<unknown, Tensor>();
  for (const tensor of tensors.toReversed()) {
    if (isKnownCover(tensor) && filesOf(tensor).every((file) => byFile.has(file))) continue;
    for (const piece of piecesIn(tensor)) {
      const file = fileOf(piece);
      if (!byFile.has(file)) byFile.set(file, new Tensor(tensor.dtype, tensor.shape, [piece]));
    }
  }
  return [...byFile.values()];
}

export function checkPieces({ name, tensor }: Slot, findings: Findings, { onlyNew = false } = {}): void {
  for (const piece of isKnownSound(tensor) ? [] : piecesIn(tensor)) {
    const damage = damageOf(piece);
    if (damage && isUnreadSubclass(damage)) findings.unchecked.add(damage.reason);
    else if (damage && !(onlyNew && findings.has(damage))) findings.addError("unreadable", damage, name, piece);
  }
}

export function checkCoverage({ name, tensor }: Slot, findings: Findings): void {
  if (isKnownCover(tensor)) return;
  const { shape } = tensor;
  const boxes: Box[] = groupReplicas(shape, piecesIn(tensor)).map(([first]) => first);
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
