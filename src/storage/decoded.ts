// Random access to compressed ranges, in fixed memory.
import { RestitchError } from "../errors.ts";
import { overLimit } from "../limits.ts";
import type { ByteRange, ByteSource } from "../tensor/source.ts";
import { readRange, withHeldRanges } from "./bytes.ts";

/** `latin1` is bytes that were taken for Latin-1 text and stored as UTF-8, as in pickles of protocol 2. */
export type Codec = "zstd" | "deflate" | "latin1";

const INPUT_BYTES = 2 ** 16;
/** Each decoder holds a window of a few megabytes. One that is put away starts again from the beginning. */
const MAX_LIVE_DECODERS = 16;
/** More are kept of those that were put away and then needed again, as the column shards of one tensor are. */
const MAX_RECALLED_DECODERS = 128;
const TRAILER_BYTES = 2 ** 12;

async function* chunksOf({ bytes, position, length }: ByteRange): AsyncGenerator<Buffer> {
  for (let done = 0; done < length; done += INPUT_BYTES) {
    yield await readRange(bytes, position + done, Math.min(INPUT_BYTES, length - done));
  }
}

async function* decodeWithFzstd(range: ByteRange): AsyncGenerator<Uint8Array> {
  const { Decompress } = await import("fzstd");
  const ready: Uint8Array[] = [];
  const decoder = new Decompress((chunk) => ready.push(chunk.slice()));
  for await (const chunk of chunksOf(range)) {
    // Small pushes bound what one of them can expand to.
    for (let at = 0; at < chunk.length; at += 1024) {
      decoder.push(new Uint8Array(chunk.subarray(at, at + 1024)));
      yield* ready.splice(0);
    }
  }
  decoder.push(new Uint8Array(0), true);
  yield* ready.splice(0);
}

async function* decodeLatin1(range: ByteRange): AsyncGenerator<Uint8Array> {
  let carry = 0;
  for await (const chunk of chunksOf(range)) {
    // A byte from 0x80 is stored as 0xc2 and itself, or as 0xc3 and itself less 0x40. The data is random, so no branches.
    let length = 0;
    let faults = 0;
    for (let at = 0; at < chunk.length; at++) {
      const byte = chunk[at];
      const isLead = (byte + 0x40) >> 8;
      chunk[length] = byte | carry;
      length += 1 - isLead;
      carry = (isLead & byte) << 6;
      faults |= byte + 0x3c;
    }
    if (faults > 0xff)
      throw new RestitchError("damaged", `the text at byte ${range.position} is not Latin-1`, {
        file: range.bytes.name,
      });
    yield chunk.subarray(0, length);
  }
}

async function* decode(range: ByteRange, codec: Codec): AsyncGenerator<Uint8Array> {
  if (codec === "latin1") return yield* decodeLatin1(range);
  const [zlib, { pipeline }] = await Promise.all([import("node:zlib"), import("node:stream")]);
  const { createZstdDecompress } = zlib as { createZstdDecompress?: typeof zlib.createInflateRaw };
  const create = codec === "deflate" ? zlib.createInflateRaw : createZstdDecompress;
  try {
    yield* create ? pipeline(chunksOf(range), create({ chunkSize: INPUT_BYTES }), () => {}) : decodeWithFzstd(range);
  } catch (cause) {
    if (cause instanceof RestitchError) throw cause;
    const reason = `the ${codec} data at byte ${range.position} cannot be decoded (${(cause as Error).message})`;
    throw new RestitchError("damaged", reason, { file: range.bytes.name, cause });
  }
}

interface Cursor {
  readonly chunks: AsyncGenerator<Uint8Array>;
  chunk: Uint8Array;
  /** The decoded position of `chunk`. */
  start: number;
}

/** The oldest come first. */
const cursors = new Map<ByteSource, Cursor>();
const recalledCursors = new Map<ByteSource, Cursor>();
const putAway = new WeakSet<ByteSource>();

/** Taking the cursor out keeps overlapping reads from sharing it. */
function takeCursor(source: ByteSource): Cursor | undefined {
  const cursor = cursors.get(source) ?? recalledCursors.get(source);
  cursors.delete(source);
  recalledCursors.delete(source);
  return cursor;
}

function keepCursor(source: ByteSource, cursor: Cursor): void {
  // Nobody reads a container's last bytes, so a cursor near them is as good as finished.
  const isRecalled = putAway.has(source) && source.size - cursor.start - cursor.chunk.length > TRAILER_BYTES;
  const [pool, limit] = isRecalled ? [recalledCursors, MAX_RECALLED_DECODERS] : [cursors, MAX_LIVE_DECODERS];
  if (pool.set(source, cursor).size <= limit) return;
  const [oldest] = pool.keys();
  pool.delete(oldest);
  putAway.add(oldest);
}

/** The `size` bytes that `range` decodes to. Reading forwards is cheap; going back decodes from the start. */
export function decodedBytes(range: ByteRange, codec: Codec, size: number): ByteSource {
  const source: ByteSource = {
    name: range.bytes.name,
    size,
    version: `${range.bytes.version}@${range.position}`,
    serial: true,
    async read(into, position) {
      let cursor = takeCursor(source);
      if (!cursor || cursor.start > position)
        cursor = { chunks: decode(range, codec), chunk: new Uint8Array(0), start: 0 };
      for (let done = 0; done < into.length; ) {
        const skip = position + done - cursor.start;
        const part = cursor.chunk.subarray(skip, skip + into.length - done);
        into.set(part, done);
        done += part.length;
        if (done === into.length) break;
        const next = await cursor.chunks.next();
        if (next.done) throw new RestitchError("damaged", `the ${codec} data ends early`, { file: source.name });
        cursor.start += cursor.chunk.length;
        cursor.chunk = next.value;
      }
      if (cursor.start + cursor.chunk.length > size)
        throw new RestitchError("damaged", `the ${codec} data is longer than ${size} bytes`, { file: source.name });
      if (position + into.length < size) keepCursor(source, cursor);
    },
  };
  return source;
}

/**
 * Decodes a range of unknown size once, to measure it. `ends` is the same content with its first and last bytes held
 * in memory, for parsing a container.
 */
export async function measureDecoded(
  range: ByteRange,
  codec: Codec,
  limit: number,
): Promise<{ bytes: ByteSource; ends: ByteSource }> {
  const held: [number, Uint8Array][] = [];
  let size = 0;
  for await (const chunk of decode(range, codec)) {
    if (chunk.length === 0) continue;
    if (held.push([size, chunk]) > 3) held.splice(1, 1);
    size += chunk.length;
    if (size > limit)
      throw overLimit(`the ${codec} data at byte ${range.position} decodes to over ${limit} bytes`, range.bytes.name);
  }
  const last = held.slice(-2);
  const tail = Buffer.concat(last.map(([, chunk]) => chunk));
  const bytes = decodedBytes(range, codec, size);
  return { bytes, ends: withHeldRanges(bytes, [...held.slice(0, 1), [size - tail.length, tail]]) };
}
