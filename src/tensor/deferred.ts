import { countObjects } from "../limits.ts";
import type { ByteSource, Piece, PieceList, StoredChunks } from "./source.ts";

/**
 * Pieces that are made only while a job needs them, so that listing, planning and copying a million chunks holds few at
 * a time. They must be known to tile their tensor exactly, and each to be the whole of an undamaged source in a file.
 */
export class DeferredPieces implements PieceList {
  readonly chunks: StoredChunks;
  readonly count: number;
  readonly #from: number;
  readonly #change: (piece: Piece) => Piece;
  #all: Piece[] | undefined;

  /** They are `count` of the chunks, beginning with number `from`, and each after `change`. */
  constructor(chunks: StoredChunks, from = 0, count = chunks.files.length, change = (piece: Piece): Piece => piece) {
    this.chunks = chunks;
    this.count = count;
    this.#from = from;
    this.#change = change;
  }

  get first(): Piece {
    return this.#from === 0 ? this.#change(this.chunks.first) : this.all()[0];
  }

  /** Made once, so that their sources tell which tensors share elements. */
  all(): readonly Piece[] {
    const { chunks } = this;
    if (!chunks.kept) countObjects(chunks.files.length);
    chunks.kept ??= chunks.pieces(0, chunks.files.length).with(0, chunks.first);
    this.#all ??= chunks.kept.slice(this.#from, this.#from + this.count).map(this.#change);
    return this.#all;
  }

  /** With sources of their own, which last only as long as the caller keeps them. */
  fresh(): Piece[] {
    return this.chunks.pieces(this.#from, this.#from + this.count).map(this.#change);
  }

  files(): readonly ByteSource[] {
    return this.chunks.files.slice(this.#from, this.#from + this.count);
  }

  map(change: (piece: Piece) => Piece): DeferredPieces {
    return new DeferredPieces(this.chunks, this.#from, this.count, (piece) => change(this.#change(piece)));
  }

  /** Whether parts of this many rows would each be whole chunks. */
  splitsInto(rows: number): boolean {
    return rows % (this.chunks.rowsEach ?? Number.NaN) === 0;
  }

  /** One such part, whose first row is `start`. */
  rows(start: number, length: number): DeferredPieces {
    const each = this.chunks.rowsEach as number;
    return new DeferredPieces(this.chunks, this.#from + start / each, Math.ceil(length / each), (stored) => {
      const { offset, size, source, start: at, strides } = this.#change(stored);
      return { offset: offset.with(0, offset[0] - start), size, source, start: at, strides };
    });
  }
}
