// Random access to compressed ranges, in fixed memory.
import type { Transform } from "node:stream";
import { promisify } from "node:util";
import { RestitchError } from "../errors.ts";
import { overLimit } from "../limits.ts";
import type { ByteRange, ByteSource } from "../tensor/source.ts";
import { cutShort, withHeldRanges } from "./bytes.ts";

/** `latin1` is bytes that were taken for Latin-1 text and stored as UTF-8, as in pickles of protocol 2. */
export type Codec = "zstd" | "deflate" | "latin1";

/** What a decoder takes in, and gives out, at a time. Each step is a trip to Node's thread pool. */
const [MIN_STEP_BYTES, MAX_STEP_BYTES] = [2 ** 16, 2 ** 20];
/** Each read of remote bytes is a request. */
const MIN_REMOTE_INPUT_BYTES = 2 ** 20;
/** Each decoder holds a window of a few megabytes. One that is put away starts again from the beginning. */
const MAX_LIVE_DECODERS = 16;
/** More are kept of those that were put away and then needed again, as the column shards of one tensor are. */
const MAX_RECALLED_DECODERS = 1024;
const TRAILER_BYTES = 2 ** 12;

/** Each chunk overwrites the one before it. */
async function* chunksOf({ bytes, position, length }: ByteRange, step: number): AsyncGenerator<Buffer> {
  if (position + length > bytes.size) throw cutShort(bytes.name, position + length, bytes.size);
  const buffer = Buffer.allocUnsafe(Math.min(length, bytes.address ? step : MIN_REMOTE_INPUT_BYTES));
  for (let done = 0; done < length; done += buffer.length) {
    const chunk = buffer.subarray(0, length - done);
    await bytes.read(chunk, position + done);
    yield chunk;
  }
}

function decodeWithZlib(input: AsyncIterable<Buffer>, decoder: Transform): AsyncIterable<Uint8Array> {
  const write = promisify<Buffer, void>(decoder.write.bind(decoder));
  const feed = async (): Promise<void> => {
    for await (const chunk of input) await write(chunk);
    decoder.end();
  };
  feed().catch((error) => decoder.destroy(error));
  return decoder;
}

async function* decodeWithFzstd(input: AsyncIterable<Buffer>): AsyncGenerator<Uint8Array> {
  const { Decompress } = await import("fzstd");
  const ready: Uint8Array[] = [];
  const decoder = new Decompress((chunk) => ready.push(chunk.slice()));
  for await (const chunk of input) {
    // Small pushes bound what one of them can expand to.
    for (let at = 0; at < chunk.length; at += 1024) {
      decoder.push(new Uint8Array(chunk.subarray(at, at + 1024)));
      yield* ready.splice(0);
    }
  }
  decoder.push(new Uint8Array(0), true);
  yield* ready.splice(0);
}

async function* decodeLatin1(input: AsyncIterable<Buffer>, range: ByteRange): AsyncGenerator<Uint8Array> {
  let carry = 0;
  for await (const chunk of input) {
    const decoded = Buffer.allocUnsafe(chunk.length);
    // A byte from 0x80 is stored as 0xc2 and itself, or as 0xc3 and itself less 0x40. The data is random, so no branches.
    let length = 0;
    let faults = 0;
    for (let at = 0; at < chunk.length; at++) {
      const byte = chunk[at];
      const isLead = (byte + 0x40) >> 8;
      decoded[length] = byte | carry;
      length += 1 - isLead;
      carry = (isLead & byte) << 6;
      faults |= byte + 0x3c;
    }
    if (faults > 0xff)
      throw new RestitchError("damaged", `the text at byte ${range.position} is not Latin-1`, {
        file: range.bytes.name,
      });
    yield decoded.subarray(0, length);
  }
}

async function* decode(range: ByteRange, codec: Codec, step = MIN_STEP_BYTES): AsyncGenerator<Uint8Array> {
  const input = chunksOf(range, step);
  if (codec === "latin1") return yield* decodeLatin1(input, range);
  const zlib = await import("node:zlib");
  const { createZstdDecompress } = zlib as { createZstdDecompress?: typeof zlib.createInflateRaw };
  const create = codec === "deflate" ? zlib.createInflateRaw : createZstdDecompress;
  try {
    yield* create ? decodeWithZlib(input, create({ chunkSize: step })) : decodeWithFzstd(input);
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

function keepCursor(source: ByteSource, cursor: Cursor, position: number): void {
  // Nobody reads a container's last bytes, so a cursor near them is as good as finished.
  const isRecalled = putAway.has(source) && source.size - position > TRAILER_BYTES;
  const [pool, limit] = isRecalled ? [recalledCursors, MAX_RECALLED_DECODERS] : [cursors, MAX_LIVE_DECODERS];
  if (pool.set(source, cursor).size <= limit) return;
  const [[oldest, { chunks }]] = pool;
  void chunks.return(undefined);
  pool.delete(oldest);
  putAway.add(oldest);
}

/**
 * Frees a decoder's buffer once its last chunk is used, where Node can (from 21 on). The collector would let 64 MB of
 * them gather first. A buffer no larger than Node's pool may have other users.
 */
function release({ buffer, byteOffset, length }: Uint8Array): void {
  if (buffer.byteLength > Buffer.poolSize && byteOffset + length === buffer.byteLength)
    (buffer as { transfer?(length: number): ArrayBuffer }).transfer?.(0);
}

/** Running a decoder to its end also checks a frame's checksum, if it has one, and frees the window. */
async function hasMore({ chunks }: Cursor): Promise<boolean> {
  for await (const chunk of chunks) if (chunk.length > 0) return true;
  return false;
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
      if (!cursor || cursor.start > position) {
        void cursor?.chunks.return(undefined);
        // Where reads are short, many sources take turns, and each holds a few steps.
        const step = Math.max(MIN_STEP_BYTES, Math.min(into.length, MAX_STEP_BYTES));
        cursor = { chunks: decode(range, codec, step), chunk: new Uint8Array(0), start: 0 };
      }
      for (let done = 0; done < into.length; ) {
        const skip = position + done - cursor.start;
        const part = cursor.chunk.subarray(skip, skip + into.length - done);
        into.set(part, done);
        done += part.length;
        if (done === into.length) break;
        const next = await cursor.chunks.next();
        if (next.done) throw new RestitchError("damaged", `the ${codec} data ends early`, { file: source.name });
        cursor.start += cursor.chunk.length;
        release(cursor.chunk);
        cursor.chunk = next.value;
      }
      const isLast = position + into.length >= size;
      if (cursor.start + cursor.chunk.length > size || (isLast && (await hasMore(cursor))))
        throw new RestitchError("damaged", `the ${codec} data is longer than ${size} bytes`, { file: source.name });
      if (!isLast) keepCursor(source, cursor, position + into.length);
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
