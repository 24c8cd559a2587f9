import { volume } from "./box.ts";
import { makePieces } from "./deferred.ts";
import { identityOf, rootOf } from "./source.ts";
import { SourceMap } from "./source-map.ts";
import type { Piece, Tensor } from "./tensor.ts";

/** The first and the last element that a piece takes from its source. */
type Span = [first: number, last: number];

const WHOLE: Span[] = [[0, Number.POSITIVE_INFINITY]];

function spanOf({ start, size, strides }: Piece): Span {
  const span: Span = [start, start];
  for (let axis = 0; axis < size.length; axis++) span[strides[axis] < 0 ? 0 : 1] += (size[axis] - 1) * strides[axis];
  return span;
}

/** How many of the spans end before `element`. */
function countBefore(spans: readonly Span[], element: number): number {
  let low = 0;
  for (let high = spans.length; low < high; ) {
    const middle = (low + high) >> 1;
    if (spans[middle][1] < element) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The ranges of their sources that some tensors take, also as the inputs of computed ones. */
export class Footprint {
  /** Their spans are worked out only if another tensor is asked about. */
  readonly #listed = new Set<Tensor>();
  #hasAllSpans = false;
  /** In order, and joined where they touch. */
  readonly #spans = new SourceMap<Span[]>();

  constructor(tensors: Iterable<Tensor>) {
    for (const tensor of tensors) this.#add(tensor);
  }

  /** Whether some of `tensor` lies within it. Replicas and padding are rightly left behind, so not all need to. */
  meets(tensor: Tensor): boolean {
    const { chunks, numbers } = tensor.deferred?.[0] ?? {};
    if (chunks ? this.#spans.get(chunks.firstId + (numbers?.[0] ?? 0)) === WHOLE : this.#listed.has(tensor))
      return true;
    if (!this.#hasAllSpans) for (const { pieces } of this.#listed) for (const piece of pieces) this.#addPiece(piece);
    this.#hasAllSpans = true;
    return tensor.pieces.some((piece) => this.#holds(piece));
  }

  #holds(piece: Piece): boolean {
    const [spans, [first, last]] = [this.#spans.get(identityOf(piece.source)) ?? [], spanOf(piece)];
    return spans[countBefore(spans, first)]?.[0] <= last;
  }

  #add(tensor: Tensor): void {
    if (!tensor.deferred) this.#listed.add(tensor);
    for (const selection of tensor.deferred ?? []) {
      const { chunks, numbers, isCut } = selection;
      if (isCut) for (const piece of makePieces([selection])) this.#addPiece(piece);
      else if (numbers) for (const number of numbers) this.#spans.set(chunks.firstId + number, WHOLE);
      else this.#spans.fill(chunks.firstId, chunks.files.length, WHOLE);
    }
  }

  #addPiece(piece: Piece): void {
    const root = rootOf(piece.source);
    const spans = this.#spans.get(identityOf(root)) ?? [];
    if (spans === WHOLE) return;
    if (root.kind === "stored" && spans.length === 0) for (const input of root.bytes.inputs ?? []) this.#add(input);
    const span = spanOf(piece);
    const from = countBefore(spans, span[0] - 1);
    let to = from;
    for (; to < spans.length && spans[to][0] <= span[1] + 1; to++) {
      [span[0], span[1]] = [Math.min(span[0], spans[to][0]), Math.max(span[1], spans[to][1])];
    }
    spans.splice(from, to - from, span);
    const isWhole = root.kind === "packed" && span[1] - span[0] + 1 === volume(root.shape);
    this.#spans.set(identityOf(root), isWhole ? WHOLE : spans);
  }
}
