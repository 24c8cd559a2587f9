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

/** `span` must not begin before the last one. */
function append(spans: Span[], span: Span): void {
  const previous = spans.at(-1);
  if (previous && span[0] <= previous[1] + 1) previous[1] = Math.max(previous[1], span[1]);
  else spans.push(span);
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
  /** Joined where they touch, and in order unless they are noted here. */
  readonly #spans = new SourceMap<Span[]>();
  readonly #unordered = new Set<Span[]>();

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
    if (this.#unordered.delete(spans))
      for (const span of spans.splice(0).sort((a, b) => a[0] - b[0])) append(spans, span);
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
    const [span, previous] = [spanOf(piece), spans.at(-1)];
    if (previous && span[0] < previous[0]) {
      this.#unordered.add(spans);
      spans.push(span);
    } else append(spans, span);
    const [[first, last]] = spans;
    const isWhole = root.kind === "packed" && last - first + 1 === volume(root.shape);
    this.#spans.set(identityOf(root), isWhole ? WHOLE : spans);
  }
}
