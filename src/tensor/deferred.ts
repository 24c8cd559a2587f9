import { countObjects } from "../limits.ts";
import type { ByteSource, Piece, PieceList } from "./source.ts";

interface PieceMaker {
  pieces(): Piece[];
  /** The file of each piece. */
  files(): readonly ByteSource[];
}

/**
 * Pieces that are made when a job first needs them, so that listing and planning a million chunks makes none. They must
 * be known to tile their tensor exactly, and each to be the whole of an undamaged source in a file.
 */
export class DeferredPieces implements PieceList {
  /** Made beforehand, since its source tells the tensor from others. */
  readonly first: Piece;
  readonly #maker: PieceMaker;
  #all: Piece[] | undefined;

  constructor(first: Piece, maker: PieceMaker) {
    this.first = first;
    this.#maker = maker;
  }

  all(): readonly Piece[] {
    if (!this.#all) {
      this.#all = this.#maker.pieces();
      this.#all[0] = this.first;
      countObjects(this.#all.length);
    }
    return this.#all;
  }

  files(): readonly ByteSource[] {
    return this.#maker.files();
  }
}
