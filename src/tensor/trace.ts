// Follows pieces back to the indexes of the row-major arrays they were cut from.
import { RestitchError } from "../errors.ts";
import { formatShape, rowMajorStrides, type Shape, sameShape } from "./box.ts";
import { overlaps } from "./overlaps.ts";
import { type SymbolicSource, type View, withRoot } from "./source.ts";
import { crop, cropAxis, type Piece, Tensor } from "./tensor.ts";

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

/**
 * Runs a structural transform backwards. Give it pairs of what the transform made from symbolic tensors, and the
 * actual tensor that stands in that place. It returns each symbolic tensor, by name, in terms of the actual ones.
 * What the transform repeated comes back as replicas, what it left out as holes, and its padding is dropped.
 */
export function invert(pairs: Iterable<{ made: Tensor; actual: Tensor }>): Map<string, Tensor> {
  const found = new Map<string, { symbol: SymbolicSource; dtype: Tensor["dtype"]; pieces: Piece[] }>();
  for (const { made, actual } of pairs) {
    for (const [piece, stored] of overlay(made, actual)) {
      const symbol = piece.source;
      if (symbol.kind === "converted") throw new RestitchError("invalid", "a cast cannot be run in reverse");
      if (symbol.kind !== "symbolic") continue;
      const entry = found.get(symbol.name) ?? { symbol, dtype: actual.dtype, pieces: [] };
      found.set(symbol.name, entry);
      if (entry.dtype !== actual.dtype) {
        throw new RestitchError("invalid", `its parts are ${entry.dtype} and ${actual.dtype}`, { tensor: symbol.name });
      }
      for (const traced of trace(piece, symbol.shape)) swapEnds(traced, stored, symbol.shape, entry.pieces);
    }
  }
  return new Map(Array.from(found, ([name, it]) => [name, new Tensor(it.dtype, it.symbol.shape, it.pieces)]));
}

/** The parts of `made`'s pieces that lie in one piece of `actual`, each with that piece. */
function* overlay(made: Tensor, actual: Tensor): Generator<[Piece, Piece]> {
  if (!sameShape(made.shape, actual.shape)) {
    const shapes = `expected shape ${formatShape(made.shape)}, found ${formatShape(actual.shape)}`;
    throw new RestitchError("invalid", shapes);
  }
  for (const [piece, stored, shared] of overlaps(made.pieces, actual.pieces)) yield [crop(piece, shared), stored];
}

function swapEnds({ piece, index, moves }: Traced, stored: Piece, origin: Shape, into: Piece[]): void {
  // A box has one axis of unit steps for each axis of the origin; any other axis is taken an index at a time.
  const size = origin.map(() => 1);
  const strides = origin.map(() => 0);
  for (const [own, move] of moves.entries()) {
    if (piece.size[own] === 1) continue;
    if (move?.step === 1 && size[move.axis] === 1) {
      size[move.axis] = piece.size[own];
      strides[move.axis] = stored.strides[own];
      continue;
    }
    for (let at = 0; at < piece.size[own]; at++) {
      const moved = move ? index.with(move.axis, index[move.axis] + at * move.step) : index;
      swapEnds({ piece: cropAxis(piece, own, at, 1), index: moved, moves }, stored, origin, into);
    }
    return;
  }
  into.push({ offset: index, size, source: stored.source, start: crop(stored, piece).start, strides });
}
