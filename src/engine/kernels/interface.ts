import type { DType, ElementConversion } from "../../tensor/dtype.ts";

/** The loops that touch tensor bytes. Addresses are byte offsets into `arena`, with any alignment. */
export interface Kernels {
  readonly arena: Uint8Array;

  /** zlib's CRC-32 of a range, unsigned. Leaves the arena as it was. */
  crc32(at: number, length: number): number;

  /** Copies `rows` packed runs of `run` bytes to places `stride` apart, and gives their CRC-32, in one pass. */
  spreadWithCrc32(target: number, source: number, run: number, rows: number, stride: number): number;

  /**
   * Copies a grid of `rows` by `columns` runs, each of `run` bytes. Strides are in bytes, and those of the source
   * may be 0. A transposition is the case in which a run is one element.
   */
  copyGrid(
    target: number,
    source: number,
    run: number,
    rows: number,
    targetRowStride: number,
    sourceRowStride: number,
    columns: number,
    targetColumnStride: number,
    sourceColumnStride: number,
  ): void;

  /**
   * Converts `count` packed elements into a range that does not overlap them. Only a cast changes the dtype.
   * Returns the first finite value that became infinite, if any did.
   */
  convert(
    conversion: ElementConversion,
    from: DType,
    to: DType,
    target: number,
    source: number,
    count: number,
  ): number | undefined;

  /** `target += scale * (left @ right)`, on packed float32 matrices. `left` is `rows` by `rank`. */
  addProduct(
    target: number,
    left: number,
    right: number,
    rows: number,
    columns: number,
    rank: number,
    scale: number,
  ): void;

  /**
   * Multiplies each block of a packed float32 matrix by its scale. The matrix begins `firstRow` rows and `firstColumn`
   * columns into its first block, and `scales` is packed too.
   */
  scaleBlocks(
    target: number,
    scales: number,
    rows: number,
    columns: number,
    blockRows: number,
    blockColumns: number,
    firstRow: number,
    firstColumn: number,
  ): void;

  /** `target = (target * keep + source * add) / divisor`, on `count` packed float32 values. */
  blend(target: number, source: number, count: number, keep: number, add: number, divisor: number): void;

  /** The sum of `(a * aFactor + b * bFactor)²` over two runs of `count` float32 values. Each square must fit float32. */
  sumOfSquares(a: number, b: number, count: number, aFactor: number, bFactor: number): number;

  /** The greatest magnitude in a float32 matrix whose rows begin `rowStride` elements apart, or NaN if it has one. */
  greatestMagnitude(at: number, rows: number, columns: number, rowStride: number): number;

  /** Whether any of `words` 32-bit words has an exponent that is all ones. `mask` has the bits of each exponent in a word. */
  hasFullExponent(at: number, words: number, mask: number): boolean;

  /** Writes 32 float32 values for each block: 16 bytes of E2M1 codes, the low half first, times 2^(exponent - 127). */
  decodeMxfp4(target: number, codes: number, exponents: number, blocks: number): void;
}
