import { countObjects, MAX_AXES, overLimit } from "../limits.ts";
import { type Box, intersect, rowMajorStrides, type Shape, sameShape, volume } from "./box.ts";
import { changed, chunkFiles, chunksWhere, makeFirstPiece, makePieces, selectionOf } from "./deferred.ts";
import { type DType, itemSize } from "./dtype.ts";
import {
  type ByteSource,
  type Change,
  converted,
  type Deferred,
  type Piece,
  rootOf,
  type Selection,
  type Source,
  sameSource,
  type TensorFields,
  type View,
} from "./source.ts";

export type { Piece };

const NO_PIECES: readonly Piece[] = [];

/**
 * A description of where a tensor's elements lie; it holds none of them. Pieces are never empty. They may repeat
 * (replicas) or leave holes until `exactCover` has proved otherwise.
 */
export class Tensor implements TensorFields {
  readonly dtype: DType;
  readonly shape: Shape;
  /** Its pieces, unless they are deferred. */
  readonly listed: readonly Piece[];
  readonly deferred: Deferred | undefined;

  constructor(dtype: DType, shape: Shape, pieces: readonly Piece[] | Deferred) {
    if (shape.length > MAX_AXES) throw overLimit(`a tensor has ${shape.length} axes, and the most is ${MAX_AXES}`);
    this.dtype = dtype;
    this.shape = shape;
    // Copied, since an array that grew by `push` has room for 17, and most tensors have one piece.
    this.listed = isDeferred(pieces) ? NO_PIECES : pieces.slice();
    this.deferred = isDeferred(pieces) ? pieces.slice() : undefined;
    countObjects(1 + this.listed.length);
  }

  /** Deferred ones are made anew each time. */
  get pieces(): readonly Piece[] {
    return this.deferred ? makePieces(this.deferred) : this.listed;
  }

  get count(): number {
    return volume(this.shape);
  }

  get byteLength(): number {
    return this.count * itemSize(this.dtype);
  }
}

function isDeferred(pieces: readonly Piece[] | Deferred): pieces is Deferred {
  return pieces.length > 0 && "chunks" in pieces[0];
}

/** The same under another identity. */
export function copyOf({ dtype, shape, deferred, listed }: Tensor): Tensor {
  return new Tensor(dtype, shape, deferred ?? listed);
}

export function withListedPieces(tensor: Tensor): Tensor {
  return tensor.deferred ? new Tensor(tensor.dtype, tensor.shape, tensor.pieces) : tensor;
}

/**
 * All of a tensor's elements, in other places or another dtype. Deferred pieces stay so and keep `change`, which should
 * therefore not refer to the tensor.
 */
export function withChange({ deferred, listed }: Tensor, dtype: DType, shape: Shape, change: Change): Tensor {
  return new Tensor(dtype, shape, deferred ? changed(deferred, change) : change(listed));
}

/** A tensor that lies in one source, by default row-major from its first element. */
export function tensorOver(source: Source, shape: Shape, start = 0, strides: Shape = rowMajorStrides(shape)): Tensor {
  const piece = { offset: shape.map(() => 0), size: shape, source, start, strides };
  return new Tensor(source.dtype, shape, volume(shape) === 0 ? [] : [piece]);
}

export function symbolic(name: string, dtype: DType, shape: Shape): Tensor {
  return tensorOver({ kind: "symbolic", dtype, shape, name }, shape);
}

/** The part of `piece` inside `box`, which must lie within it. */
export function crop(piece: Piece, { offset, size }: Box): Piece {
  countObjects();
  let start = piece.start;
  for (let axis = 0; axis < offset.length; axis++) start += (offset[axis] - piece.offset[axis]) * piece.strides[axis];
  return { offset, size, source: piece.source, start, strides: piece.strides };
}

/** The part of `piece` that is `length` long on one axis, beginning `skip` elements in. */
export function cropAxis(piece: Piece, axis: number, skip: number, length: number): Piece {
  return crop(piece, {
    offset: piece.offset.with(axis, piece.offset[axis] + skip),
    size: piece.size.with(axis, length),
  });
}

/** Rounds to another floating dtype, when the tensor is read. */
export function cast(tensor: Tensor, dtype: DType): Tensor {
  if (dtype === tensor.dtype) return tensor;
  const castOne = (piece: Piece): Piece => ({ ...piece, source: converted(piece.source, "cast", dtype) });
  return withChange(tensor, dtype, tensor.shape, (pieces) => pieces.map(castOne));
}

/** Whether both describe the very same stored elements, as tied weights do. */
export function sameElements(a: Tensor, b: Tensor): boolean {
  if (a === b) return true;
  if (a.dtype !== b.dtype || !sameShape(a.shape, b.shape)) return false;
  const [one, other] = [firstPiece(a), firstPiece(b)];
  if (one && other && !samePiece(one, other)) return false;
  const [own, others] = [a.pieces, b.pieces];
  return own.length === others.length && own.every((piece, index) => samePiece(piece, others[index]));
}

function samePiece(a: Piece, b: Piece): boolean {
  return sameShape(a.offset, b.offset) && sameShape(a.size, b.size) && sameView(a, b);
}

export function sameView(a: View, b: View): boolean {
  return a.start === b.start && sameSource(a.source, b.source) && sameShape(a.strides, b.strides);
}

/** The pieces that meet `box`, cropped to it. Other rooms see pieces only so, which leaves their stored form free. */
export function piecesIn({ pieces }: Tensor, box?: Box): readonly Piece[] {
  if (!box) return pieces;
  return pieces.flatMap((piece) => {
    const common = intersect(piece, box);
    return common ? [crop(piece, common)] : [];
  });
}

/** Whether its pieces are deferred, and no container of theirs has turned out to be damaged. */
export function isKnownSound({ deferred }: Tensor): boolean {
  return deferred?.every(({ chunks }) => chunks.isKnownSound) ?? false;
}

/** The selected chunks, whole. That may leave holes, so it serves only to have them opened or checked. */
export function asStored({ chunks, numbers }: Selection): Tensor {
  return new Tensor(chunks.dtype, chunks.shape, [selectionOf(chunks, numbers)]);
}

/** The chunks that the wanted pieces of a deferred tensor lie in, `asStored`. */
export function chunksUnder({ deferred = [] }: Tensor, isWanted: (piece: Piece, chunkId: number) => boolean): Tensor[] {
  return chunksWhere(deferred, isWanted).map(asStored);
}

/** None if the tensor is empty. Unlike `piecesIn`, this and `filesOf` do not make every deferred piece. */
export function firstPiece({ deferred, listed }: Tensor): Piece | undefined {
  return deferred ? makeFirstPiece(deferred) : listed[0];
}

/** The file of each piece that lies in one. */
export function filesOf({ deferred, listed }: Tensor): readonly ByteSource[] {
  if (deferred) return chunkFiles(deferred);
  return listed.map(({ source }) => rootOf(source)).flatMap((root) => ("bytes" in root ? root.bytes : []));
}

/** Whether its pieces hold more elements than it has. */
export function hasSurplus({ listed, count }: Tensor): boolean {
  return listed.reduce((held, { size }) => held + volume(size), 0) > count;
}
