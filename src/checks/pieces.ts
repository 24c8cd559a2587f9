// Questions about where a tensor's elements lie. Containers must be open, unless a function says otherwise.

import type { Slot } from "../engine/plan.ts";
import type { RestitchError } from "../errors.ts";
import type { Entry, TensorEntry } from "../state/entry.ts";
import { tensorsIn } from "../state/tensors-only.ts";
import { type Box, unravel } from "../tensor/box.ts";
import { findCoverFault, groupReplicas, isKnownCover } from "../tensor/cover.ts";
import { type ByteSource, type RootSource, rootOf } from "../tensor/source.ts";
import { filesOf, firstPiece, isKnownSound, type Piece, piecesIn, Tensor } from "../tensor/tensor.ts";

/** Each tensor, those inside objects included. */
export function slotsOf(entries: readonly Entry[]): Slot[] {
  return entries.flatMap(({ name, value }) => tensorsIn(value).map((tensor) => ({ name, tensor })));
}

/** What a piece is read from in the end. For a container that is not open, the container. */
export function contentOf({ source }: Piece): RootSource {
  const root = rootOf(source);
  return root.kind === "packed" && root.content ? rootOf(root.content.source) : root;
}

export function damageOf(piece: Piece): RestitchError | undefined {
  const content = contentOf(piece);
  return content.kind === "damaged" ? content.error : undefined;
}

/** The file that holds a piece, whether or not its container is open. */
export function fileOf({ source }: Piece): ByteSource | undefined {
  const root = rootOf(source);
  return "bytes" in root ? root.bytes : undefined;
}

/** The path of the file that holds a tensor's first piece, or its first in `box`. */
export function firstFileOf(tensor: Tensor, box?: Box): string | undefined {
  if (!box && isKnownCover(tensor)) return filesOf(tensor)[0].name;
  const piece = box ? piecesIn(tensor, box)[0] : firstPiece(tensor);
  return piece && fileOf(piece)?.name;
}

/** The readable pieces, grouped by the elements that they hold. */
export function readableReplicas(tensor: Tensor): Piece[][] {
  const readable = piecesIn(tensor).filter((piece) => !damageOf(piece));
  return groupReplicas(tensor.shape, readable);
}

/** The tensor with one readable piece for each element, if it has that. */
export function readableCover(tensor: Tensor): Tensor | undefined {
  if (isKnownSound(tensor)) return tensor;
  const { dtype, shape } = tensor;
  const distinct = readableReplicas(tensor).map(([first]) => first);
  return findCoverFault(shape, distinct) ? undefined : new Tensor(dtype, shape, distinct);
}

/** Those of the entries that have a readable cover, with that as their value. */
export function readableEntries(entries: readonly TensorEntry[]): TensorEntry[] {
  return entries.flatMap((entry) => {
    const value = readableCover(entry.value);
    return value ? { ...entry, value } : [];
  });
}

/** An element's region, and the file that holds it. */
export function locateElement(tensor: Tensor, flat: number): { region: Box; file: string | undefined } {
  const region = { offset: unravel(tensor.shape, flat), size: tensor.shape.map(() => 1) };
  return { region, file: firstFileOf(tensor, region) };
}
