import { rootOf, type Source, type StoredChunks } from "./source.ts";
import type { Piece, Tensor } from "./tensor.ts";

/** The first and the last element that a piece takes from its source. */
type Span = [first: number, last: number];

function spanOf({ start, size, strides }: Piece): Span {
  const span: Span = [start, start];
  for (let axis = 0; axis < size.length; axis++) span[strides[axis] < 0 ? 0 : 1] += (size[axis] - 1) * strides[axis];
  return span;
}

/** The ranges of their sources that some tensors take, also as the inputs of computed ones. */
export class Footprint {
  readonly #tensors = new Set<Tensor>();
  /** What the deferred tensors lie in. Comparing that spares making their pieces. */
  readonly #chunks = new Set<StoredChunks>();
  #spans: Map<Source, Span[]> | undefined;

  constructor(tensors: Iterable<Tensor>) {
    for (const tensor of tensors) {
      if (tensor.deferred) this.#chunks.add(tensor.deferred.chunks);
      else this.#tensors.add(tensor);
    }
  }

  /** Whether some of `tensor` lies within it. Replicas and padding are rightly left behind, so not all need to. */
  meets(tensor: Tensor): boolean {
    if (this.#tensors.has(tensor)) return true;
    if (tensor.deferred && this.#chunks.has(tensor.deferred.chunks)) return true;
    this.#spans ??= this.#index();
    return tensor.pieces.some((piece) => {
      const spans = this.#spans?.get(rootOf(piece.source)) ?? [];
      const [first, last] = spanOf(piece);
      let [low, high] = [0, spans.length];
      while (low < high) {
        const middle = (low + high) >> 1;
        if (spans[middle][0] <= last) low = middle + 1;
        else high = middle;
      }
      return low > 0 && spans[low - 1][1] >= first;
    });
  }

  /** Each source's spans by their first element, with each last one raised to the furthest so far. */
  #index(): Map<Source, Span[]> {
    const bySource = new Map<Source, Span[]>();
    for (const { pieces } of this.#tensors) {
      for (const piece of pieces) {
        const root = rootOf(piece.source);
        if (root.kind === "stored") for (const input of root.bytes.inputs ?? []) this.#tensors.add(input);
        if (!bySource.get(root)?.push(spanOf(piece))) bySource.set(root, [spanOf(piece)]);
      }
    }
    for (const spans of bySource.values()) {
      spans.sort((a, b) => a[0] - b[0]);
      for (let at = 1; at < spans.length; at++) spans[at][1] = Math.max(spans[at][1], spans[at - 1][1]);
    }
    return bySource;
  }
}
