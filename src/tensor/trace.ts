// Follows pieces back to the indexes of the row-major arrays they were cut from.
import { rowMajorStrides, type Shape } from "./box.ts";
import { type View, withRoot } from "./source.ts";
import { cropAxis, type Piece } from "./tensor.ts";

/** A piece in which each step along an axis is a step along one axis of the origin, without wrapping. */
interface Traced {
  readonly piece: Piece;
  /** The origin's index of the piece's first element. */
  readonly index: number[];
  /** For each axis of the piece, the origin's axis and the step on it; nothing where the piece does not move. */
  readonly moves: ({ axis: number; step: number } | undefined)[];
}

function* trace(piece: Piece, origin: Shape): Generator<Traced> {
  const strides = rowMajorStrides(origin);
  const index = origin.map((length, axis) => Math.floor(piece.start / strides[axis]) % length);
  const last = [...index];
  const moves: Traced["moves"] = piece.size.map(() => undefined);
  const finestFirst = [...piece.size.keys()].sort((a, b) => piece.strides[a] - piece.strides[b]);
  for (const own of finestFirst) {
    const [length, stride] = [piece.size[own], piece.strides[own]];
    if (length === 1 || stride === 0) continue;
    const axis = strides.findIndex((each) => each <= stride);
    const step = stride / strides[axis];
    const fits = Number.isInteger(step) ? Math.floor((origin[axis] - 1 - last[axis]) / step) + 1 : 1;
    if (fits < length) {
      // Cut where the axis first wraps, then in halves, so that depth stays logarithmic and cuts stay on whole rows.
      const period = Number.isInteger(step) ? Math.ceil(origin[axis] / step) : 1;
      const cut = fits + Math.floor((length - fits) / period / 2) * period;
      yield* trace(cropAxis(piece, own, 0, cut), origin);
      yield* trace(cropAxis(piece, own, cut, length - cut), origin);
      return;
    }
    last[axis] += (length - 1) * step;
    moves[own] = { axis, step };
  }
  yield { piece, index, moves };
}

/** Restates a piece of a row-major array of shape `origin`, now that `content` says where that array lies. */
export function substitute(piece: Piece, origin: Shape, content: View): Piece[] {
  const source = withRoot(piece.source, content.source);
  if (isRowMajor(origin, content.strides)) {
    return [
      { offset: piece.offset, size: piece.size, source, start: piece.start + content.start, strides: piece.strides },
    ];
  }
  return Array.from(trace(piece, origin), ({ piece: { offset, size }, index, moves }) => ({
    offset,
    size,
    source,
    start: index.reduce((sum, at, axis) => sum + at * content.strides[axis], content.start),
    strides: moves.map((move) => (move ? move.step * content.strides[move.axis] : 0)),
  }));
}

function isRowMajor(shape: Shape, strides: Shape): boolean {
  for (let axis = shape.length - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && strides[axis] !== stride) return false;
  }
  return true;
}
