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
  /** That of the chunk whose elements these are. */
  readonly id?: number;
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
  /** For a stored chunk, whose source is made anew at each use: tells it from every other chunk. */
  readonly id?: number;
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
  /** That of the chunk that is lost. */
  readonly id?: number;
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

/** One tensor's chunks, which are numbered from 0. */
export interface StoredChunks {
  readonly dtype: DType;
  readonly shape: Shape;
  /** The file of each, unless it is lost: its file is missing, or too short. */
  readonly files: readonly (ByteSource | undefined)[];
  readonly hasLost: boolean;
  /** The id of the first one. The others follow. A chunk that is a container gives its id to its source. */
  readonly firstId: number;
  /** Set while none is lost, and all that have been opened could be read. */
  readonly isKnownSound: boolean;
  /** By default, of all of them. */
  pieces(numbers?: readonly number[]): Piece[];
}

/** Turns each piece into any number of others over the same source, and keeps their order. */
export type Change = (pieces: readonly Piece[]) => Piece[];

/** Some stored chunks, and how their pieces become a tensor's. Each gives at least one. */
export interface Selection {
  readonly chunks: StoredChunks;
  /** Missing if it is all of them. */
  readonly numbers: readonly number[] | undefined;
  readonly change: Change | undefined;
  /** Whether it may leave out elements of the chunks' sources. */
  readonly isCut: boolean;
}

/** How to make a tensor's pieces. They are known to tile it exactly, unless it is only opened or checked (`asStored`). */
export type Deferred = readonly Selection[];

/** A `Tensor`, as a source can refer to it without a circle of imports. */
export interface TensorFields {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly pieces: readonly Piece[];
  readonly listed: readonly Piece[];
  readonly deferred: Deferred | undefined;
  readonly count: number;
  readonly byteLength: number;
}

export function rootOf(source: Source): RootSource {
  return source.kind === "converted" ? rootOf(source.from) : source;
}

/** What all the objects that stand for one source have in common. */
export type Identity = RootSource | number;

/** That of its root. */
export function identityOf(source: Source): Identity {
  const root = rootOf(source);
  return (root as PackedSource).id ?? root;
}

/** Whether both give the same elements: those of one root, after the same conversions. */
export function sameSource(a: Source, b: Source): boolean {
  if (a.kind === "converted" && b.kind === "converted")
    return a.dtype === b.dtype && a.conversion === b.conversion && sameSource(a.from, b.from);
  return a.kind === b.kind && identityOf(a) === identityOf(b);
}

export function converted(from: Source, conversion: ElementConversion, dtype: DType = from.dtype): Source {
  return { kind: "converted", dtype, conversion, from };
}

/** `source`'s conversions, applied to `root` in place of its own root. */
export function withRoot(source: Source, root: Source): Source {
  return source.kind === "converted" ? converted(withRoot(source.from, root), source.conversion, source.dtype) : root;
}
