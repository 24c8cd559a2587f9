import { getOrInsert } from "../collections.ts";
import { withDetails } from "../errors.ts";
import { type PackedSource, rootOf, type Unpacker, type View } from "../tensor/source.ts";
import { type Piece, Tensor } from "../tensor/tensor.ts";
import { substitute } from "../tensor/trace.ts";
import type { Slot } from "./plan.ts";

/** Opens the containers that these tensors lie in, all at once, so that neighbours share reads. */
export async function openContainers(tensors: Iterable<Tensor>): Promise<void> {
  const waiting = new Map<Unpacker, Set<PackedSource>>();
  for (const { pieces } of tensors) {
    for (const piece of pieces) {
      const root = rootOf(piece.source);
      if (root.kind === "packed" && !root.content) getOrInsert(waiting, root.unpacker, () => new Set()).add(root);
    }
  }
  for (const [unpacker, sources] of waiting) await unpacker.unpack([...sources]);
}

/** `tensor` in terms of stored and damaged sources alone. Its containers must be open. */
export function unpacked(tensor: Tensor): Tensor {
  const pieces: Piece[] = [];
  for (const piece of tensor.pieces) {
    const root = rootOf(piece.source);
    if (root.kind !== "packed") pieces.push(piece);
    else for (const part of substitute(piece, root.shape, root.content as View)) pieces.push(part);
  }
  return new Tensor(tensor.dtype, tensor.shape, pieces);
}

/** Opens each value's containers, and replaces it by the same in terms of stored sources. */
export async function storedTensors(slots: Map<Tensor, Slot>): Promise<void> {
  await openContainers(Array.from(slots.values(), ({ tensor }) => tensor));
  for (const [key, { name, tensor }] of slots) {
    const stored = unpacked(tensor);
    assertUndamaged(stored, name);
    slots.set(key, { name, tensor: stored });
  }
}

/** Throws the first damage that `unpacked` brought to light. */
export function assertUndamaged(tensor: Tensor, name: string): void {
  for (const piece of tensor.pieces) {
    const root = rootOf(piece.source);
    if (root.kind === "damaged") throw withDetails(root.error, { tensor: name });
  }
}
