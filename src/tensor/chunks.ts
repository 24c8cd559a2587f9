// One tensor's chunks in an index. What is known of them is kept in columns, so their sources can be made and dropped freely.
import type { RestitchError } from "../errors.ts";
import { type Box, rowMajorStrides, type Shape, sameShape } from "./box.ts";
import type { DType } from "./dtype.ts";
import {
  type ByteSource,
  type PackedSource,
  type Piece,
  type RootSource,
  rootOf,
  type Source,
  type StoredChunks,
  type StoredSource,
  type TensorFields,
  type Unpacker,
  type View,
} from "./source.ts";

/** The range of its file that a chunk's container takes. */
interface Place {
  readonly position: number;
  readonly length: number;
}

/** What a format knows of one tensor's chunks. */
export interface ChunkIndex {
  readonly unpacker: Unpacker;
  /** Only a lost chunk may have no place. */
  chunkAt(number: number): Box & { readonly place: Place | undefined };
  whyLost(number: number): RestitchError;
}

/** Where the elements lie inside a container. Nearly all of a tensor's containers share one. */
interface Interior {
  readonly skip: number;
  readonly length: number;
  readonly start: number;
  readonly strides: Shape;
  readonly hasCrc: boolean;
}

let nextId = 0;

/** Gives the first of them. */
function takeIds(count: number): number {
  nextId += count;
  return nextId - count;
}

/** Listed pieces as chunks, so that a tensor can be cut into many parts with no objects for them. They must tile it. */
export function listedChunks({ dtype, shape, listed }: TensorFields): StoredChunks | undefined {
  const roots = listed.map(({ source }) => rootOf(source));
  // A job must know at its start what is computed, and what a container of unknown kind holds.
  const isPlain = (root: RootSource): root is StoredSource | ChunkSource =>
    root instanceof ChunkSource || (root.kind === "stored" && !root.bytes.inputs);
  if (listed.length === 0 || !roots.every(isPlain)) return undefined;
  const pieces = (numbers?: readonly number[]): Piece[] => numbers?.map((number) => listed[number]) ?? [...listed];
  const files = roots.map(({ bytes }) => bytes);
  return { dtype, shape, files, hasLost: false, firstId: takeIds(listed.length), isKnownSound: false, pieces };
}

/** The chunks must tile `shape`. */
export class ChunksInFiles implements StoredChunks {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly files: StoredChunks["files"];
  readonly hasLost: boolean;
  readonly firstId: number;
  readonly index: ChunkIndex;
  isKnownSound: boolean;
  /** For each container that has been opened. Only one that does not simply hold its elements keeps a view. */
  #contents: (Interior | View | undefined)[] | undefined;
  #crcs: number[] | undefined;
  #latest: Interior | undefined;

  constructor(
    { name, dtype, shape }: { name: string; dtype: DType; shape: Shape },
    files: StoredChunks["files"],
    index: ChunkIndex,
  ) {
    this.name = name;
    this.dtype = dtype;
    this.shape = shape;
    this.files = files;
    this.index = index;
    this.hasLost = files.includes(undefined);
    this.isKnownSound = !this.hasLost;
    this.firstId = takeIds(files.length);
  }

  pieces(numbers?: readonly number[]): Piece[] {
    const pieces = new Array<Piece>((numbers ?? this.files).length);
    for (let at = 0; at < pieces.length; at++) {
      const number = numbers ? numbers[at] : at;
      const { offset, size, place } = this.index.chunkAt(number);
      const previous = at > 0 ? pieces[at - 1] : undefined;
      const strides = previous && sameShape(previous.size, size) ? previous.strides : rowMajorStrides(size);
      const source: Source = this.files[number]
        ? new ChunkSource(this, number, size, place as Place)
        : { kind: "damaged", dtype: this.dtype, error: this.index.whyLost(number), id: this.firstId + number };
      pieces[at] = { offset, size, source, start: 0, strides };
    }
    return pieces;
  }

  contentOf({ id, bytes, position }: ChunkSource): View | undefined {
    const content = this.#contents?.[id - this.firstId];
    if (!content || "source" in content) return content;
    const { skip, length, start, strides, hasCrc } = content;
    const crc = hasCrc ? (this.#crcs as number[])[id - this.firstId] >>> 0 : undefined;
    return {
      source: { kind: "stored", dtype: this.dtype, bytes, position: position + skip, length, crc, id },
      start,
      strides,
    };
  }

  remember({ id, bytes, position }: ChunkSource, view: View): void {
    const { source, start, strides } = view;
    this.#contents ??= new Array(this.files.length);
    this.#crcs ??= new Array<number>(this.files.length);
    // Two stretches may open it at once. A view that is kept has no id, so only one may ever be seen.
    if (this.#contents[id - this.firstId]) return;
    if (source.kind !== "stored" || source.bytes !== bytes) {
      this.#contents[id - this.firstId] = view;
      this.isKnownSound &&= rootOf(source).kind !== "damaged";
      return;
    }
    const [skip, { length, crc }, latest] = [source.position - position, source, this.#latest];
    const hasCrc = crc !== undefined;
    const isAlike = latest?.skip === skip && latest.length === length && latest.start === start;
    if (!isAlike || latest.hasCrc !== hasCrc || !sameShape(latest.strides, strides))
      this.#latest = { skip, length, start, strides, hasCrc };
    this.#contents[id - this.firstId] = this.#latest;
    // A signed one takes no room of its own.
    this.#crcs[id - this.firstId] = (crc ?? 0) | 0;
  }
}

class ChunkSource implements PackedSource {
  readonly kind = "packed";
  readonly id: number;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly bytes: ByteSource;
  readonly position: number;
  readonly length: number;
  readonly #chunks: ChunksInFiles;
  #content: View | undefined;

  constructor(chunks: ChunksInFiles, number: number, shape: Shape, { position, length }: Place) {
    this.id = chunks.firstId + number;
    this.dtype = chunks.dtype;
    this.shape = shape;
    this.bytes = chunks.files[number] as ByteSource;
    this.position = position;
    this.length = length;
    this.#chunks = chunks;
  }

  get name(): string {
    return this.#chunks.name;
  }

  get unpacker(): Unpacker {
    return this.#chunks.index.unpacker;
  }

  get content(): View | undefined {
    this.#content ??= this.#chunks.contentOf(this);
    return this.#content;
  }

  set content(view: View) {
    this.#chunks.remember(this, view);
  }
}
