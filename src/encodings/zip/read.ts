import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_DIRECTORY_BYTES } from "../../limits.ts";
import { mergeRanges, readRange, withHeldRanges } from "../../storage/bytes.ts";
import { decodedBytes } from "../../storage/decoded.ts";
import type { ByteRange, ByteSource } from "../../tensor/source.ts";
import {
  CENTRAL_HEADER,
  DEFLATED,
  END,
  LOCAL_HEADER,
  OVERFLOW,
  STORED,
  ZIP64_END,
  ZIP64_EXTRA,
  ZIP64_LOCATOR,
} from "./records.ts";

/** An entry of the central directory. Positions count from the start of the archive. */
export interface ZipEntry {
  readonly name: string;
  readonly method: number;
  readonly crc: number;
  readonly size: number;
  readonly storedSize: number;
  readonly headerAt: number;
  /** Where the directory holds `crc`. */
  readonly crcAt: number;
}

/** Enough for the whole directory of a one-tensor archive. */
export const SHORT_TAIL = 1024;
const LONGEST_TAIL = 2 ** 16 + END.length + ZIP64_LOCATOR.length;
/** Reading through an entry of this size costs less than another call. */
const SMALL_ENTRY_BYTES = 2 ** 14;
const HEADER_SPAN_BYTES = 2 ** 18;

function damaged({ bytes, position }: ByteRange, reason: string, hint?: string): RestitchError {
  const subject = position > 0 ? `the zip archive at byte ${position}` : "the zip archive";
  return new RestitchError("damaged", `${subject} ${reason}`, { file: bytes.name, hint });
}

async function readIn(archive: ByteRange, at: number, length: number): Promise<Buffer> {
  if (!(at + length <= archive.length)) throw damaged(archive, "points past its own end");
  return readRange(archive.bytes, archive.position + at, length);
}

function readUint64(bytes: Buffer, at: number): number {
  return Number(bytes.readBigUInt64LE(at));
}

/** Lists the archive that fills `archive`. */
export async function readDirectory(archive: ByteRange): Promise<ZipEntry[]> {
  const { at, length } = await findDirectory(archive);
  if (length > MAX_DIRECTORY_BYTES) throw damaged(archive, `claims a directory of ${length} bytes`);
  const directory = await readIn(archive, at, length);
  const entries: ZipEntry[] = [];
  for (let cursor = 0; cursor < length; ) {
    const nameAt = cursor + CENTRAL_HEADER.length;
    if (nameAt > length || directory.readUInt32LE(cursor) !== CENTRAL_HEADER.signature) {
      throw damaged(archive, "has a malformed directory");
    }
    const extraAt = nameAt + directory.readUInt16LE(cursor + 28);
    const commentAt = extraAt + directory.readUInt16LE(cursor + 30);
    const wide = zip64Values(directory.subarray(extraAt, commentAt));
    const [size, storedSize, headerAt] = [24, 20, 42].map((field) => {
      const value = directory.readUInt32LE(cursor + field);
      return value === OVERFLOW ? (wide.shift() ?? value) : value;
    });
    entries.push({
      name: directory.toString("utf8", nameAt, extraAt),
      method: directory.readUInt16LE(cursor + 10),
      crc: directory.readUInt32LE(cursor + CENTRAL_HEADER.crcAt),
      size,
      storedSize,
      headerAt,
      crcAt: at + cursor + CENTRAL_HEADER.crcAt,
    });
    cursor = commentAt + directory.readUInt16LE(cursor + 32);
  }
  return entries;
}

async function findDirectory(archive: ByteRange): Promise<{ at: number; length: number }> {
  for (const reach of [SHORT_TAIL, LONGEST_TAIL]) {
    const tailLength = Math.min(reach, archive.length);
    const tail = await readIn(archive, archive.length - tailLength, tailLength);
    let end = tail.length - END.length;
    while (end >= 0 && tail.readUInt32LE(end) !== END.signature) end--;
    if (end < 0 || (end < ZIP64_LOCATOR.length && reach === SHORT_TAIL)) continue;
    const locator = end - ZIP64_LOCATOR.length;
    if (locator < 0 || tail.readUInt32LE(locator) !== ZIP64_LOCATOR.signature) {
      return { at: tail.readUInt32LE(end + 16), length: tail.readUInt32LE(end + 12) };
    }
    const record = await readIn(archive, readUint64(tail, locator + 8), ZIP64_END.length);
    if (record.readUInt32LE(0) !== ZIP64_END.signature) throw damaged(archive, "has a malformed ZIP64 end record");
    return { at: readUint64(record, 48), length: readUint64(record, 40) };
  }
  throw damaged(
    archive,
    "is truncated or overwritten: it has no end record",
    "Its save, copy or download may not have finished",
  );
}

function zip64Values(extra: Buffer): number[] {
  for (let at = 0; at + 4 <= extra.length; at += 4 + extra.readUInt16LE(at + 2)) {
    if (extra.readUInt16LE(at) !== ZIP64_EXTRA) continue;
    const count = Math.min(extra.readUInt16LE(at + 2), extra.length - at - 4) >> 3;
    return Array.from({ length: count }, (_, index) => readUint64(extra, at + 4 + 8 * index));
  }
  return [];
}

/**
 * Where an entry's content lies. Only its local header knows, because writers pad there to align the data. Pass
 * `lasting`, the same bytes, if the archive's own are good only for now.
 */
export async function locateEntry(archive: ByteRange, entry: ZipEntry, lasting = archive.bytes): Promise<ByteRange> {
  const header = await readIn(archive, entry.headerAt, LOCAL_HEADER.length);
  const at = entry.headerAt + LOCAL_HEADER.length + header.readUInt16LE(26) + header.readUInt16LE(28);
  if (header.readUInt32LE(0) !== LOCAL_HEADER.signature || at + entry.storedSize > archive.length) {
    throw damaged(archive, `has a malformed header for ${entry.name}`);
  }
  const stored = { bytes: lasting, position: archive.position + at, length: entry.storedSize };
  if (entry.method === STORED && entry.size === entry.storedSize) return stored;
  if (entry.method !== DEFLATED) throw damaged(archive, `holds ${entry.name} by the unknown method ${entry.method}`);
  return { bytes: decodedBytes(stored, "deflate", entry.size), position: 0, length: entry.size };
}

/** `locateEntry` for many, with the headers of small entries read together. */
export async function locateEntries(
  archive: ByteRange,
  entries: readonly ZipEntry[],
  lasting: ByteSource,
): Promise<Map<ZipEntry, ByteRange>> {
  const headers = entries.map((entry) => ({
    bytes: archive.bytes,
    position: entry.headerAt,
    length: LOCAL_HEADER.length,
    entry,
  }));
  const located = new Map<ZipEntry, ByteRange>();
  await mapConcurrently(
    mergeRanges(headers, HEADER_SPAN_BYTES, () => SMALL_ENTRY_BYTES),
    async ({ position, length, members }) => {
      const span = await readIn(archive, position, length);
      const bytes = withHeldRanges(archive.bytes, [[archive.position + position, span]]);
      for (const { entry } of members) located.set(entry, await locateEntry({ ...archive, bytes }, entry, lasting));
    },
  );
  return located;
}
