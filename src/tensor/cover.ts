import { RestitchError } from "../errors.ts";
import { MAX_CUT_AXES, overLimit } from "../limits.ts";
import { type Box, formatBox, formatShape, intersect, rowMajorStrides, type Shape, unravel, volume } from "./box.ts";
import { rootOf } from "./source.ts";
import { type Piece, Tensor } from "./tensor.ts";

/** A region that no box holds, or that boxes of different extents share. */
export interface CoverFault {
  readonly kind: "gap" | "overlap";
  readonly region: Box;
}

/**
 * One piece for each element, or an error that names the region where that is impossible. Of replicas (pieces with
 * the same box) the first readable one is kept.
 */
export function exactCover(tensor: Tensor, name?: string, file?: string): readonly Piece[] {
  if (isKnownCover(tensor)) return tensor.pieces;
  const pieces = groupReplicas(tensor.shape, tensor.pieces).map((replicas) => {
    const readable = replicas.find((piece) => rootOf(piece.source).kind !== "damaged");
    return readable ?? replicas[0];
  });
  for (const piece of pieces) {
    const root = rootOf(piece.source);
    if (root.kind === "damaged") throw root.error;
  }
  const fault = areShardsInOrder(tensor.shape, pieces) ? undefined : findCoverFault(tensor.shape, pieces);
  if (!fault) return pieces;
  const region = `${formatBox(fault.region)} of shape ${formatShape(tensor.shape)}`;
  const [reason, hint] =
    fault.kind === "gap"
      ? ["no stored piece covers", "A rank's part may be missing from the checkpoint"]
      : ["stored pieces overlap in", "Files from different saves may be mixed"];
  throw new RestitchError("damaged", `${reason} ${region}`, { file, tensor: name, hint });
}

/** Whether its reader has proved already that its pieces tile it, and lie in files that are there. */
export function isKnownCover({ deferred }: Tensor): boolean {
  return deferred?.every(({ chunks }) => !chunks.hasLost) ?? false;
}

/** Throws what `exactCover` would. */
export function assertCovered(tensor: Tensor, name?: string, file?: string): void {
  if (!isKnownCover(tensor)) exactCover(tensor, name, file);
}

/** The tensor with the pieces of its `exactCover`: itself, unless it has replicas. */
export function withExactCover(tensor: Tensor, name?: string, file?: string): Tensor {
  if (isKnownCover(tensor)) return tensor;
  const pieces = exactCover(tensor, name, file);
  return tensor.deferred || pieces.length === tensor.listed.length
    ? tensor
    : new Tensor(tensor.dtype, tensor.shape, pieces);
}

/** Whether non-empty boxes inside `shape` are known to hold each of its elements once. */
export function tilesExactly(shape: Shape, boxes: readonly Box[]): boolean {
  if (boxes.length === 0 || shape.length > MAX_CUT_AXES) return false;
  return areShardsInOrder(shape, boxes) || !findCoverFault(shape, boxes);
}

/** The usual case: they are cut along one axis, and each begins where the last one ends. */
function areShardsInOrder(shape: Shape, boxes: readonly Box[]): boolean {
  const differs = shape.findIndex((length, axis) => boxes[0]?.size[axis] !== length);
  const cut = Math.max(differs, 0);
  let end = 0;
  for (const { offset, size } of boxes) {
    for (let axis = 0; axis < shape.length; axis++) {
      if (axis !== cut && (offset[axis] !== 0 || size[axis] !== shape[axis])) return false;
    }
    if (offset[cut] !== end) return false;
    end += size[cut];
  }
  return end === shape[cut];
}

/** Groups the non-empty boxes that are equal, in order of first appearance. */
export function groupReplicas<T extends Box>(shape: Shape, boxes: readonly T[]): T[][] {
  if (boxes.length === 1) return [[boxes[0]]];
  const strides = rowMajorStrides(shape);
  const groups: T[][] = [];
  const byFirstElement = new Map<number, T[]>();
  for (const box of boxes) {
    let first = 0;
    for (let axis = 0; axis < strides.length; axis++) first += box.offset[axis] * strides[axis];
    const group = byFirstElement.get(first);
    if (group?.[0].size.every((length, axis) => length === box.size[axis])) {
      group.push(box);
    } else {
      const fresh = [box];
      groups.push(fresh);
      if (!group) byFirstElement.set(first, fresh);
    }
  }
  return groups;
}

/**
 * Proves, in linear time, that non-empty boxes tile `shape`. A box is a signed sum of the orthants that begin at its
 * corners, so boxes tile the shape exactly when their corners cancel those of the whole. The first corner that does
 * not cancel is an element that is held zero times, or more than once.
 */
export function findCoverFault(shape: Shape, boxes: readonly Box[]): CoverFault | undefined {
  if (volume(shape) === 0) return undefined;
  const strides = rowMajorStrides(shape);
  const corners = new Map<number, number>([[0, -1]]);
  const addCorners = (box: Box, axis: number, element: number, sign: number): void => {
    if (axis === shape.length) {
      corners.set(element, (corners.get(element) ?? 0) + sign);
      return;
    }
    const end = box.offset[axis] + box.size[axis];
    addCorners(box, axis + 1, element + box.offset[axis] * strides[axis], sign);
    if (end < shape[axis]) addCorners(box, axis + 1, element + end * strides[axis], -sign);
  };
  for (const box of boxes) {
    if (shape.length > MAX_CUT_AXES && shape.filter((length, axis) => box.size[axis] < length).length > MAX_CUT_AXES)
      throw overLimit(`a tensor of shape ${formatShape(shape)} is cut along over ${MAX_CUT_AXES} axes`);
    addCorners(box, 0, 0, 1);
  }

  let first = Number.POSITIVE_INFINITY;
  for (const [element, sum] of corners) if (sum !== 0 && element < first) first = element;
  const excess = corners.get(first);
  if (excess === undefined) return undefined;
  const point = { offset: unravel(shape, first), size: shape.map(() => 1) };
  if (excess < 0) return { kind: "gap", region: growGap(point, shape, boxes) };
  const [one, other] = boxes.filter((box) => intersect(box, point));
  return { kind: "overlap", region: intersect(one, other) ?? point };
}

/** Extends an uncovered element, last axis first, until it meets covered ones. */
function growGap(point: Box, shape: Shape, boxes: readonly Box[]): Box {
  const { offset } = point;
  const size = [...point.size];
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    size[axis] = shape[axis] - offset[axis];
    for (const box of boxes) if (intersect(box, { offset, size })) size[axis] = box.offset[axis] - offset[axis];
  }
  return { offset, size };
}
