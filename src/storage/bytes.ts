// Byte sources in memory, and small helpers for reading any source.
import { groupBy } from "../collections.ts";
import { mapConcurrently } from "../concurrency.ts";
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

/** `source`, with its first and last `length` bytes read now, side by side. */
export async function withHeldEnds(source: ByteSource, length: number): Promise<ByteSource> {
  if (source.size <= 2 * length) return withHeldRanges(source, [[0, await readAll(source)]]);
  const readEnd = async (at: number): Promise<[number, Buffer]> => [at, await readRange(source, at, length)];
  return withHeldRanges(source, await mapConcurrently([0, source.size - length], readEnd));
}

/** Ranges of one source that are worth fetching in one read. */
export interface Span<T extends RangeOf<unknown>> extends RangeOf<T["bytes"]> {
  readonly members: T[];
}

interface RangeOf<Bytes> {
  readonly bytes: Bytes;
  readonly position: number;
  readonly length: number;
}

/** Joins ranges that lie within `gapOf` bytes of each other into spans of at most `limit` bytes. */
export function mergeRanges<T extends RangeOf<unknown>>(
  ranges: readonly T[],
  limit: number,
  gapOf: (bytes: T["bytes"]) => number,
): Span<T>[] {
  const spans: { bytes: T["bytes"]; position: number; length: number; members: T[] }[] = [];
  for (const [bytes, list] of groupBy(ranges, (range) => range.bytes as T["bytes"])) {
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
