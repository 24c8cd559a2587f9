import { countObjects } from "../limits.ts";
import { withExactCover } from "../tensor/cover.ts";
import { chunkCount } from "../tensor/deferred.ts";
import { type ByteSource, rootOf } from "../tensor/source.ts";
import { filesOf, type Tensor, tensorOver } from "../tensor/tensor.ts";

/** Room in a file for a tensor's row-major bytes. */
export interface Slot {
  /** What errors call the tensor. */
  readonly name: string;
  readonly tensor: Tensor;
  /** Whether to compute the CRC-32 of the bytes as they pass. */
  readonly checksum?: boolean;
}

/** Bytes of a known length that hold checksums, and so are made once slots are written. */
export interface LateBytes {
  readonly length: number;
  /** Whether it needs only the slots before it in the file, or all of them. */
  readonly needs: "earlier" | "all";
  render(crcOf: (slot: Slot) => number): Uint8Array;
}

export type Segment = Uint8Array | Slot | LateBytes;

/** A file as a format declares it: its segments, end to end. */
export interface OutputFile {
  /** Its path inside the output. */
  readonly name: string;
  /**
   * They may be made anew on each pass over the plan, so that only those in hand exist. Their tensors must then be the
   * same objects each time, or deferred.
   */
  readonly segments: Iterable<Segment>;
}

export interface PlannedFile extends OutputFile {
  readonly size: number;
  /** For each slot's tensor, unless it is deferred: the same with exactly one piece for every element. */
  readonly covers: ReadonlyMap<Tensor, Slot>;
  /** How many chunks the deferred ones read. */
  readonly deferredChunks: number;
  readonly reads: readonly ByteSource[];
}

/**
 * A job whose every output element is proved to have exactly one source. It is deterministic, its size depends on
 * pieces and not on bytes, and any subset of its files is a plan too.
 */
export type Plan = readonly PlannedFile[];

export function isSlot(segment: Segment): segment is Slot {
  return "tensor" in segment;
}

function segmentLength(segment: Segment): number {
  return isSlot(segment) ? segment.tensor.byteLength : segment.length;
}

export function totalLength(segments: Iterable<Segment>): number {
  let total = 0;
  for (const segment of segments) total += segmentLength(segment);
  return total;
}

export function planBytes(plan: Plan): number {
  return plan.reduce((sum, file) => sum + file.size, 0);
}

/** Reads nothing. `origin` is the checkpoint that errors should name. */
export function planFiles(files: readonly OutputFile[], origin?: string): Plan {
  return files.map((file) => planFile(file, origin));
}

function planFile({ name, segments }: OutputFile, origin: string | undefined): PlannedFile {
  const covers = new Map<Tensor, Slot>();
  const reads = new Set<ByteSource>();
  let [size, deferredChunks] = [0, 0];
  for (const segment of segments) {
    countObjects();
    size += segmentLength(segment);
    if (!isSlot(segment) || covers.has(segment.tensor)) continue;
    const cover = proveCovered(segment.tensor, segment.name, origin);
    addBytesUnder(cover, reads);
    if (cover.deferred) deferredChunks += chunkCount(cover.deferred);
    else covers.set(segment.tensor, { name: segment.name, tensor: cover });
  }
  return { name, segments, size, covers, deferredChunks, reads: [...reads] };
}

/** Every slot's tensor, file by file. */
export function* tensorsOf(plan: Plan): Generator<Tensor> {
  for (const { segments } of plan) for (const segment of segments) if (isSlot(segment)) yield segment.tensor;
}

export function bytesReadBy(plan: Plan): ByteSource[] {
  const found = new Set<ByteSource>();
  for (const { reads } of plan) for (const bytes of reads) found.add(bytes);
  return [...found];
}

/** All the bytes that these tensors read, those that computed ones come from included. */
export function bytesUnder(tensors: readonly Tensor[]): ByteSource[] {
  const found = new Set<ByteSource>();
  for (const tensor of tensors) addBytesUnder(tensor, found);
  return [...found];
}

function addBytesUnder(tensor: Tensor, found: Set<ByteSource>): void {
  for (const bytes of filesOf(tensor)) {
    if (found.has(bytes)) continue;
    found.add(bytes);
    for (const input of bytes.inputs ?? []) addBytesUnder(input, found);
  }
}

function proveCovered(tensor: Tensor, name: string, origin: string | undefined): Tensor {
  countObjects();
  const cover = withExactCover(tensor, name, origin);
  for (const piece of cover.listed) {
    const root = rootOf(piece.source);
    if (root.kind === "stored") for (const input of root.bytes.inputs ?? []) proveCovered(input, name, origin);
  }
  return cover;
}

/** Any bytes as a tensor, so that they travel the way tensors do. */
export function bytesAsTensor(bytes: ByteSource): Tensor {
  return tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: bytes.size }, [bytes.size]);
}

export function copiedFile(name: string, bytes: ByteSource): OutputFile {
  return { name, segments: [{ name, tensor: bytesAsTensor(bytes) }] };
}

export function textFile(name: string, text: string): OutputFile {
  return { name, segments: [Buffer.from(text)] };
}
