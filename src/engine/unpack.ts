import { groupBy } from "../collections.ts";
import { withDetails } from "../errors.ts";
import { type Identity, identityOf, type PackedSource, rootOf, type View } from "../tensor/source.ts";
import { type Piece, Tensor, withListedPieces } from "../tensor/tensor.ts";
import { substitute } from "../tensor/trace.ts";
import type { Slot } from "./plan.ts";

/** So many items are enough for neighbours to share their reads. */
const MAX_WAITING = 2 ** 14;

/** Opens the containers that these tensors lie in, many at once. */
export async function openContainers(tensors: Iterable<Tensor>): Promise<void> {
  const waiting = new Map<Identity, PackedSource>();
  const openWaiting = async (): Promise<void> => {
    for (const [unpacker, sources] of groupBy([...waiting.values()], (it) => it.unpacker))
      await unpacker.unpack(sources);
    waiting.clear();
  };
  for (const { pieces } of tensors) {
    for (const piece of pieces) {
      const root = rootOf(piece.source);
      if (root.kind === "packed" && !root.content) waiting.set(identityOf(root), root);
    }
    if (waiting.size >= MAX_WAITING) await openWaiting();
  }
  await openWaiting();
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
  // Deferred pieces are made once for both steps.
  const listed = Array.from(slots.values(), ({ tensor }) => withListedPieces(tensor));
  await openContainers(listed);
  let at = 0;
  for (const [key, { name }] of slots) {
    const stored = unpacked(listed[at++]);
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
