import { countObjects, MAX_AXES, overLimit } from "../limits.ts";
import { type Box, intersect, rowMajorStrides, type Shape, sameShape, volume } from "./box.ts";
import { type DType, itemSize } from "./dtype.ts";
import {
  type ByteSource,
  converted,
  type Piece,
  type PieceList,
  rootOf,
  type Source,
  type TensorFields,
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
  readonly deferred: PieceList | undefined;

  constructor(dtype: DType, shape: Shape, pieces: readonly Piece[] | PieceList) {
    if (shape.length > MAX_AXES) throw overLimit(`a tensor has ${shape.length} axes, and the most is ${MAX_AXES}`);
    this.dtype = dtype;
    this.shape = shape;
    // Copied, since an array that grew by `push` has room for 17, and most tensors have one piece.
    this.listed = "chunks" in pieces ? NO_PIECES : pieces.slice();
    this.deferred = "chunks" in pieces ? pieces : undefined;
    countObjects(1 + this.listed.length);
  }

  get pieces(): readonly Piece[] {
    return this.deferred?.all() ?? this.listed;
  }

  get count(): number {
    return volume(this.shape);
  }

  get byteLength(): number {
    return this.count * itemSize(this.dtype);
  }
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
  return new Tensor(dtype, tensor.shape, (tensor.deferred ?? tensor.listed).map(castOne));
}

/** Whether both describe the very same stored elements, as tied weights do. */
export function sameElements(a: Tensor, b: Tensor): boolean {
  if (a === b) return true;
  if (firstPiece(a)?.source !== firstPiece(b)?.source) return false;
  if (a.dtype !== b.dtype || !sameShape(a.shape, b.shape) || a.pieces.length !== b.pieces.length) return false;
  return a.pieces.every(({ source, start, offset, size, strides }, index) => {
    const other = b.pieces[index];
    const sameBox = sameShape(offset, other.offset) && sameShape(size, other.size);
    return sameBox && source === other.source && start === other.start && sameShape(strides, other.strides);
  });
}

/** The pieces that meet `box`, cropped to it. Other rooms see pieces only so, which leaves their stored form free. */
export function piecesIn({ pieces }: Tensor, box?: Box): readonly Piece[] {
  if (!box) return pieces;
  return pieces.flatMap((piece) => {
    const common = intersect(piece, box);
    return common ? [crop(piece, common)] : [];
  });
}

/** For one pass over them. Deferred pieces are not kept afterwards, so their sources are no other tensor's. */
export function freshPieces({ deferred, listed }: Tensor): readonly Piece[] {
  return deferred?.fresh() ?? listed;
}

/** All that may be damaged or opened: deferred pieces are neither, until something has made and kept them. */
export function keptPieces(tensor: Tensor): readonly Piece[] {
  return tensor.deferred?.chunks.kept ? tensor.pieces : tensor.listed;
}

/** None if the tensor is empty. Unlike `piecesIn`, this and `filesOf` make no deferred pieces. */
export function firstPiece({ deferred, listed }: Tensor): Piece | undefined {
  return deferred?.first ?? listed[0];
}

/** The file of each piece that lies in one. */
export function filesOf({ deferred, listed }: Tensor): readonly ByteSource[] {
  return (
    deferred?.files() ??
    listed.map(({ source }) => rootOf(source)).flatMap((root) => ("bytes" in root ? root.bytes : []))
  );
}

/** Whether its pieces hold more elements than it has. */
export function hasSurplus({ listed, count }: Tensor): boolean {
  return listed.reduce((held, { size }) => held + volume(size), 0) > count;
}

/** Where the elements lie, each source once. */
export function sourcesOf({ pieces }: Tensor): Source[] {
  return [...new Set(pieces.map(({ source }) => source))];
}
