// Questions about where a tensor's elements lie. Containers must be open, unless a function says otherwise.
import type { RestitchError } from "../errors.ts";
import type { TensorEntry } from "../state/entry.ts";
import { type Box, intersect, rowMajorStrides, type Shape } from "../tensor/box.ts";
import { findCoverFault, groupReplicas } from "../tensor/cover.ts";
import { type ByteSource, type RootSource, rootOf } from "../tensor/source.ts";
import { type Piece, Tensor } from "../tensor/tensor.ts";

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

/** The tensor with one readable piece for each element, if it has that. */
export function readableCover({ dtype, shape, pieces }: Tensor): Tensor | undefined {
  const readable = pieces.filter((piece) => !damageOf(piece));
  const distinct = groupReplicas(shape, readable).map(([first]) => first);
  return findCoverFault(shape, distinct) ? undefined : new Tensor(dtype, shape, distinct);
}

/** Those of the entries that have a readable cover, with that as their value. */
export function wholeEntries(entries: readonly TensorEntry[]): TensorEntry[] {
  return entries.flatMap((entry) => {
    const value = readableCover(entry.value);
    return value ? { ...entry, value } : [];
  });
}

/** The index on each axis of the element that is `flat` elements in. */
export function unravel(shape: Shape, flat: number): number[] {
  return rowMajorStrides(shape).map((stride, axis) => Math.floor(flat / stride) % shape[axis]);
}

/** An element's region, and the file that holds it. */
export function locateElement({ shape, pieces }: Tensor, flat: number): { region: Box; file: string | undefined } {
  const region = { offset: unravel(shape, flat), size: shape.map(() => 1) };
  const piece = pieces.find((each) => intersect(each, region));
  return { region, file: piece && fileOf(piece)?.name };
}
