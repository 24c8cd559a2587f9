import type { RestitchError } from "../errors.ts";
import type { Box, Shape } from "./box.ts";
import type { DType, ElementConversion } from "./dtype.ts";

/** A local file, which any thread can use by its path. */
export interface FileAddress {
  readonly path: string;
  /** How a source was when it was opened. It must still be so once it has been read. */
  readonly stamp?: FileStamp;
}

/** What a file system says of a file. The times are its `mtime` and `ctime`, in milliseconds. */
export interface FileStamp {
  readonly size: number;
  readonly modified: number;
  readonly changed: number;
  readonly inode: number;
  /** Its mode, owner, group and number of links. */
  readonly attributes: string;
}

/** Memory. Not a typed array, because those end at 4 GiB on Node 20. */
export interface MemoryAddress {
  readonly buffer: ArrayBufferLike;
  readonly byteOffset: number;
}

/** An HTTP request for part of a remote file, which any thread can repeat for another part. */
export interface RangeRequest {
  readonly origin: string;
  readonly path: string;
  readonly headers: Readonly<Record<string, string>>;
  /** What an answer must say of the file. */
  readonly size: number;
  readonly version: string | undefined;
}

/** A file's content, which can be read at any position. */
export interface ByteReader {
  /** What messages call it: a path or a URL. */
  readonly name: string;
  readonly size: number;
  /** Changes when the content does: a modification time or an ETag. */
  readonly version?: string;
  /** Fills `into` completely, or throws. */
  read(into: Uint8Array, position: number): Promise<void>;
  /** Lets the engine read synchronously, on any thread. */
  readonly address?: FileAddress | MemoryAddress;
  /** Reading across a gap of up to this many bytes is cheaper than a second request. */
  readonly cheapGap?: number;
}

/** How a float32 matrix follows from its inputs. */
export type Formula =
  /** `inputs[0] + scale · inputs[1] @ inputs[2]` */
  | { readonly kind: "add-product"; readonly scale: number }
  /** A sum starts as `inputs[0]`. Each further input makes it `sum · keep + input · add`, and at the end it is divided. */
  | {
      readonly kind: "blend";
      readonly factors: readonly (readonly [keep: number, add: number])[];
      readonly divisor: number;
    }
  /** Each block of `inputs[0]`, times its element of `inputs[1]`. */
  | { readonly kind: "scale-blocks"; readonly block: readonly number[] }
  /** For each 32 elements of a row, 16 bytes of codes in `inputs[0]` and one byte of exponent in `inputs[1]`. */
  | { readonly kind: "decode-mxfp4" }
  /** A row of each input in turn. It alone keeps its inputs' dtype. */
  | { readonly kind: "interleave-rows" };

/** How a few bytes follow from one number for each block of a float32 matrix, which is their only input. */
export interface Summary {
  readonly statistic: "greatest-magnitude" | "sum-of-squares";
  readonly block: readonly number[];
  /** Writes the bytes, given the blocks' numbers in row-major order. */
  finish(blocks: Float64Array): void;
  isFinished: boolean;
}

/** Bytes that are stored, decoded or computed. */
export interface ByteSource extends ByteReader {
  /** Set where reads are cheap only one at a time and in order, as under a decompressor. */
  readonly serial?: boolean;
  /**
   * For bytes that arrive through a file, which the engine can then read in place: lays `ranges` end to end at its
   * start, where they last until `use` returns.
   */
  stage?<T>(ranges: readonly Omit<ByteRange, "bytes">[], use: (address: FileAddress) => T): Promise<T>;
  /** For bytes that are computed: the tensors they are computed from. */
  readonly inputs?: readonly TensorFields[];
  /** Lets the engine compute them itself, on any thread. */
  readonly formula?: Formula;
  /** For memory that is filled by a pass over its input, which the first job that needs it makes. */
  readonly summary?: Summary;
  /** For a remote file: a recent request of `read`'s, if there is one. */
  latestRequest?(): RangeRequest | undefined;
  /**
   * For a remote file that has a place in a local cache: brings it there whole, after which it has an `address`.
   * `onBytes` is told how many of its bytes have arrived so far.
   */
  download?(options: { signal?: AbortSignal; onBytes?: (bytes: number) => void }): Promise<void>;
}

export interface ByteRange {
  readonly bytes: ByteSource;
  readonly position: number;
  readonly length: number;
}

/** Elements packed in a range of bytes. */
export interface StoredSource extends ByteRange {
  readonly kind: "stored";
  readonly dtype: DType;
  /** The CRC-32 that the writer recorded for the whole range. */
  readonly crc?: number;
}

/** Another source, with each element changed. */
export interface ConvertedSource {
  readonly kind: "converted";
  readonly dtype: DType;
  readonly conversion: ElementConversion;
  readonly from: Source;
}

/**
 * A row-major array somewhere inside a container, such as a DCP item. Opening containers costs a read each, so it
 * waits until a job needs the elements.
 */
export interface PackedSource extends ByteRange {
  readonly kind: "packed";
  readonly dtype: DType;
  readonly shape: Shape;
  /** The name it is stored under. */
  readonly name: string;
  readonly unpacker: Unpacker;
  /** Where the elements turned out to be. */
  content?: View;
}

export interface Unpacker {
  /** Sets `content` on each source, to a damaged source where it cannot be read. */
  unpack(sources: readonly PackedSource[]): Promise<void>;
}

/** Elements that should be there and are not. Only a job that needs them fails. */
export interface DamagedSource {
  readonly kind: "damaged";
  readonly dtype: DType;
  readonly error: RestitchError;
}

/** A row-major array with no content, for tracing where a transform puts each element. */
export interface SymbolicSource {
  readonly kind: "symbolic";
  readonly dtype: DType;
  readonly shape: Shape;
  readonly name: string;
}

/** A flat array of elements. */
export type Source = StoredSource | ConvertedSource | PackedSource | DamagedSource | SymbolicSource;

export type RootSource = Exclude<Source, ConvertedSource>;

/** Element `index` is element `start + index · strides` of `source`. */
export interface View {
  readonly source: Source;
  readonly start: number;
  readonly strides: readonly number[];
}

/** A box of a tensor, and where its elements lie. The view's indexes count from the box's first element. */
export interface Piece extends Box, View {}

/** One tensor's chunks in an index, which are numbered from 0. */
export interface StoredChunks {
  /** The file of each. */
  readonly files: readonly ByteSource[];
  /** Made beforehand, since its source tells the tensor from others. */
  readonly first: Piece;
  /** Set if they are whole rows, in order, and all but the last have this many. */
  readonly rowsEach: number | undefined;
  /** New objects at each call. */
  pieces(from: number, to: number): Piece[];
  /** All the pieces, once something has needed them to last. */
  kept?: Piece[];
}

/** `DeferredPieces`, as a source can refer to them without a circle of imports. */
export interface PieceList {
  readonly chunks: StoredChunks;
  readonly count: number;
  readonly first: Piece;
  all(): readonly Piece[];
  fresh(): Piece[];
  files(): readonly ByteSource[];
  map(change: (piece: Piece) => Piece): PieceList;
  splitsInto(rows: number): boolean;
  rows(start: number, length: number): PieceList;
}

/** A `Tensor`, as a source can refer to it without a circle of imports. */
export interface TensorFields {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly pieces: readonly Piece[];
  readonly listed: readonly Piece[];
  readonly deferred: PieceList | undefined;
  readonly count: number;
  readonly byteLength: number;
}

export function rootOf(source: Source): RootSource {
  return source.kind === "converted" ? rootOf(source.from) : source;
}

const conversions = new WeakMap<Source, ConvertedSource[]>();

/** Equal requests give the same object, so that tied tensors stay recognisable through a cast. */
export function converted(from: Source, conversion: ElementConversion, dtype: DType = from.dtype): Source {
  const known = conversions.get(from) ?? [];
  let source = known.find((other) => other.conversion === conversion && other.dtype === dtype);
  if (!source) {
    source = { kind: "converted", dtype, conversion, from };
    conversions.set(from, [...known, source]);
  }
  return source;
}

/** `source`'s conversions, applied to `root` in place of its own root. */
export function withRoot(source: Source, root: Source): Source {
  return source.kind === "converted" ? converted(withRoot(source.from, root), source.conversion, source.dtype) : root;
}
