import { type Box, intersect } from "./box.ts";

/** Below this many pairs, trying them all is cheaper than dividing further. */
const FEW_PAIRS = 64;

/**
 * Every pair of a box from each list that share elements, with what they share. It halves space rather than trying
 * all pairs, so for two tilings it takes time near linear in boxes and overlaps.
 */
export function overlaps<A extends Box, B extends Box>(left: readonly A[], right: readonly B[]): [A, B, Box][] {
  const slabs = left.length * right.length > FEW_PAIRS ? asSlabs(right) : undefined;
  if (slabs) return slabOverlaps(left, slabs.sorted, slabs.axis);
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

/** The boxes in order, if they differ on one axis only and are apart on it, as row or column shards are. */
function asSlabs<B extends Box>(boxes: readonly B[]): { sorted: B[]; axis: number } | undefined {
  const [first, last] = [boxes[0], boxes[boxes.length - 1]];
  const axis = first.offset.findIndex((at, each) => at !== last.offset[each]);
  const isAlike = ({ offset, size }: Box): boolean =>
    offset.every((at, each) => each === axis || (at === first.offset[each] && size[each] === first.size[each]));
  if (axis < 0 || !boxes.every(isAlike)) return undefined;
  const sorted = boxes.toSorted((a, b) => a.offset[axis] - b.offset[axis]);
  const isApart = sorted.every((box, index) => index === 0 || endOf(sorted[index - 1], axis) <= box.offset[axis]);
  return isApart ? { sorted, axis } : undefined;
}

function slabOverlaps<A extends Box, B extends Box>(boxes: readonly A[], slabs: B[], axis: number): [A, B, Box][] {
  const found: [A, B, Box][] = [];
  for (const box of boxes) {
    let first = 0;
    for (let after = slabs.length; first < after; ) {
      const middle = (first + after) >> 1;
      if (endOf(slabs[middle], axis) <= box.offset[axis]) first = middle + 1;
      else after = middle;
    }
    for (let at = first; at < slabs.length && slabs[at].offset[axis] < endOf(box, axis); at++) {
      const shared = intersect(box, slabs[at]);
      if (shared) found.push([box, slabs[at], shared]);
      // It misses on another axis, where all slabs are alike.
      else if (slabs[at].size[axis] > 0) break;
    }
  }
  return found;
}

function endOf({ offset, size }: Box, axis: number): number {
  return offset[axis] + size[axis];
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
