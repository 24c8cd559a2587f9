import { type Box, intersect } from "./box.ts";

/** Below this many pairs, trying them all is cheaper than dividing further. */
const FEW_PAIRS = 64;

/**
 * Every pair of a box from each list that share elements, with what they share. It halves space rather than trying
 * all pairs, so for two tilings it takes time near linear in boxes and overlaps.
 */
export function overlaps<A extends Box, B extends Box>(left: readonly A[], right: readonly B[]): [A, B, Box][] {
  const found: [A, B, Box][] = [];
  const visit = (as: readonly A[], bs: readonly B[], floor: readonly number[]): void => {
    const cut = as.length * bs.length > FEW_PAIRS ? bestCut([...as, ...bs], floor) : undefined;
    if (cut) {
      const below = (box: Box): boolean => box.offset[cut.axis] < cut.at;
      const above = (box: Box): boolean => box.offset[cut.axis] + box.size[cut.axis] > cut.at;
      visit(as.filter(below), bs.filter(below), floor);
      visit(as.filter(above), bs.filter(above), floor.with(cut.axis, cut.at));
      return;
    }
    for (const a of as) {
      for (const b of bs) {
        const shared = intersect(a, b);
        // A pair that straddles a cut is met on both sides, and belongs to the one where its overlap begins.
        if (shared?.offset.every((at, axis) => at >= floor[axis])) found.push([a, b, shared]);
      }
    }
  };
  visit(left, right, left[0]?.offset.map(() => 0) ?? []);
  return found;
}

/** The median cut that leaves the fewest boxes on its fuller side, unless none helps. */
function bestCut(boxes: readonly Box[], floor: readonly number[]): { axis: number; at: number } | undefined {
  let best: { axis: number; at: number } | undefined;
  let fewest = boxes.length * 0.9;
  for (const axis of floor.keys()) {
    const starts = Float64Array.from(boxes, (box) => box.offset[axis]).sort();
    const inside = starts.subarray(starts.findLastIndex((start) => start <= floor[axis]) + 1);
    if (inside.length === 0) continue;
    const at = inside[inside.length >> 1];
    let above = 0;
    for (const box of boxes) if (box.offset[axis] + box.size[axis] > at) above++;
    const fuller = Math.max(starts.indexOf(at), above);
    if (fuller < fewest) [best, fewest] = [{ axis, at }, fuller];
  }
  return best;
}
