// Byte sources in memory, and small helpers for reading any source.
import { RestitchError } from "../errors.ts";
import type { ByteRange, ByteSource, MemoryAddress } from "../tensor/source.ts";

/** Memory of any size: a typed array, or a buffer with an offset and a length. */
export interface MemoryRange extends MemoryAddress {
  readonly byteLength: number;
}

export function memoryBytes({ buffer, byteOffset, byteLength }: MemoryRange, name = "memory"): ByteSource {
  return {
    name,
    size: byteLength,
    address: { buffer, byteOffset },
    async read(into, position) {
      if (position + into.length > byteLength) throw cutShort(name, position + into.length, byteLength);
      into.set(new Uint8Array(buffer, byteOffset + position, into.length));
    },
  };
}

export function cutShort(file: string, needed: number, size?: number, tensor?: string): RestitchError {
  const found = size === undefined ? "" : `, and it has ${size}`;
  return new RestitchError("damaged", `the file is truncated: ${needed} bytes are needed${found}`, {
    file,
    tensor,
    hint: "Its save, copy or download may not have finished",
  });
}

export function wholeRange(bytes: ByteSource): ByteRange {
  return { bytes, position: 0, length: bytes.size };
}

export async function readRange(source: ByteSource, position: number, length: number): Promise<Buffer> {
  if (position < 0 || position + length > source.size) throw cutShort(source.name, position + length, source.size);
  const bytes = Buffer.allocUnsafe(length);
  if (length > 0) await source.read(bytes, position);
  return bytes;
}

export function readAll(source: ByteSource): Promise<Buffer> {
  return readRange(source, 0, source.size);
}

/** `source`, answering from `held` (position to content) the reads that lie inside one of those ranges. */
export function withHeldRanges(source: ByteSource, held: readonly (readonly [number, Uint8Array])[]): ByteSource {
  return {
    name: source.name,
    size: source.size,
    async read(into, position) {
      const range = held.find(([start, bytes]) => position >= start && position + into.length <= start + bytes.length);
      if (range) into.set(range[1].subarray(position - range[0], position - range[0] + into.length));
      else await source.read(into, position);
    },
  };
}

/** Ranges of one source that are worth fetching in one read. */
export interface Span<T> extends ByteRange {
  readonly members: T[];
}

/** Joins ranges that lie within `gapOf` bytes of each other into spans of at most `limit` bytes. */
export function mergeRanges<T extends ByteRange>(
  ranges: readonly T[],
  limit: number,
  gapOf: (bytes: ByteSource) => number,
): Span<T>[] {
  const bySource = new Map<ByteSource, T[]>();
  for (const range of ranges) {
    const list = bySource.get(range.bytes);
    if (list) list.push(range);
    else bySource.set(range.bytes, [range]);
  }
  const spans: { bytes: ByteSource; position: number; length: number; members: T[] }[] = [];
  for (const [bytes, list] of bySource) {
    const gap = gapOf(bytes);
    let span: (typeof spans)[number] | undefined;
    for (const range of list.sort((a, b) => a.position - b.position)) {
      const end = range.position + range.length;
      if (span && range.position <= span.position + span.length + gap && end - span.position <= limit) {
        span.length = Math.max(span.length, end - span.position);
        span.members.push(range);
      } else {
        span = { bytes, position: range.position, length: range.length, members: [range] };
        spans.push(span);
      }
    }
  }
  return spans;
}
