// TensorStore's OCDBT: a manifest that points to a B-tree, whose leaves hold small values and point to large ones.
// Numbers are varints, and tables are stored column by column. https://google.github.io/tensorstore/kvstore/ocdbt/
import { getOrInsert } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { assertHeapLeft, countObjects, MAX_TEXT_BYTES, overLimit } from "../../limits.ts";
import { cutShort, memoryBytes, readAll, readRange, wholeRange } from "../../storage/bytes.ts";
import { measureDecoded } from "../../storage/decoded.ts";
import type { Place } from "../../storage/place.ts";
import type { ByteRange, ByteSource } from "../../tensor/source.ts";
import { endsInItsCrc } from "./crc32c.ts";
import { Cursor } from "./cursor.ts";
import { MANIFEST_FILE } from "./files.ts";
import { missingFile, type Store } from "./store.ts";

const MAGIC = { manifest: 0x0cdb3a2a, node: 0x0cdb20de };
const HEADER_BYTES = 14;
const CRC_BYTES = 4;
/** Orbax ends a node at 100 MB. */
const MAX_NODE_BYTES = MAX_TEXT_BYTES;
const HEAP_PER_ROW = 200;

// Keys and paths are cut at any byte, so they are held as Latin-1 until they are whole.
const asLatin1 = (text: string): string => Buffer.from(text).toString("latin1");
const asUtf8 = (text: string): string => Buffer.from(text, "latin1").toString();

interface DataFile {
  readonly path: string;
  /** What the paths in a node of this file are relative to. */
  readonly base: string;
}

interface Location {
  readonly file: DataFile;
  readonly position: number;
  readonly length: number;
}

interface Subtree extends Location {
  readonly height: number;
  /** What all its keys begin with, and leave out. */
  readonly prefix: string;
}

/** The database in `folder`. Its tree covers all the processes that saved, so their own manifests are not read. */
export async function openOcdbt(folder: Place): Promise<Store> {
  const files = new Map<string, Promise<ByteSource>>();
  const open = (path: string): Promise<ByteSource> =>
    getOrInsert(files, path, async () => {
      const file = folder.child(asUtf8(path));
      const info = await file.stat();
      if (!info) throw missingFile(file);
      return file.open(info);
    });
  const rangeAt = async ({ file, position, length }: Location): Promise<ByteRange> => {
    const bytes = await open(file.path);
    if (position + length > bytes.size) throw cutShort(bytes.name, position + length, bytes.size);
    return { bytes, position, length };
  };

  const values = new Map<string, ByteRange | Location>();
  const visited = new Set<string>();
  const readNode = async (subtree: Subtree): Promise<Subtree[]> => {
    const node = await openEnvelope(await rangeAt(subtree), "node");
    if (visited.size === visited.add(`${subtree.position} ${subtree.file.path}`).size)
      throw node.damaged("the OCDBT tree reaches one node twice");
    return parseNode(node, subtree, values);
  };
  let level = [parseManifest(await openEnvelope(wholeRange(await open(MANIFEST_FILE)), "manifest"))];
  while (level.length > 0) level = (await mapConcurrently(level, readNode)).flat();

  return {
    folder,
    hasIndex: true,
    async get(key) {
      const value = values.get(asLatin1(key));
      return value && "file" in value ? rangeAt(value) : value;
    },
  };
}

/** A magic number, the length, a version, a compression, the body, and a CRC of all that. */
async function openEnvelope({ bytes, position, length }: ByteRange, kind: keyof typeof MAGIC): Promise<Cursor> {
  const [file, what] = [bytes.name, `the OCDBT ${kind} at byte ${position}`];
  if (length > MAX_NODE_BYTES) throw overLimit(`${what} has over ${MAX_NODE_BYTES} bytes`, file);
  const whole = await readRange(bytes, position, length);
  if (length < HEADER_BYTES + CRC_BYTES || whole.readUInt32BE(0) !== MAGIC[kind])
    throw new RestitchError("damaged", `no OCDBT ${kind} begins at byte ${position}`, { file });
  const declared = Number(whole.readBigUInt64LE(4));
  if (declared !== length || !endsInItsCrc(whole))
    throw new RestitchError("damaged", `${what} does not match its checksum`, { file });
  const [version, compression] = whole.subarray(12, HEADER_BYTES);
  if (version !== 0 || compression > 1)
    throw new RestitchError("unsupported", `${what} has version ${version} and compression ${compression}`, { file });
  const body = whole.subarray(HEADER_BYTES, -CRC_BYTES);
  if (compression === 0) return new Cursor(body, file);
  const decoded = await measureDecoded(wholeRange(memoryBytes(body, file)), "zstd", MAX_NODE_BYTES);
  return new Cursor(await readAll(decoded.bytes), file);
}

function readRowCount(cursor: Cursor): number {
  const count = cursor.varint();
  assertHeapLeft(count * HEAP_PER_ROW, cursor.file);
  return count;
}

/** Each string begins as the one before it does. Some tables have one more column, ahead of the bytes. */
function readStrings(cursor: Cursor, count: number, hasColumn: boolean): [string[], number[]] {
  const shared = [0, ...cursor.varints(Math.max(count - 1, 0))];
  const lengths = cursor.varints(count);
  const column = hasColumn ? cursor.varints(count) : [];
  let last = "";
  const strings = lengths.map((length, row) => {
    if (shared[row] > last.length || shared[row] + length > 0xffff) throw cursor.damaged("a key has a wrong length");
    countObjects(1 + (shared[row] >> 8));
    last = last.slice(0, shared[row]) + cursor.take(length).toString("latin1");
    return last;
  });
  return [strings, column];
}

/** Reads a table of files, and gives the reader of a column that refers to it. */
function readFileTable(cursor: Cursor, base: string): (count: number) => DataFile[] {
  const [paths, baseLengths] = readStrings(cursor, readRowCount(cursor), true);
  const files = paths.map((path, row) => ({ path: base + path, base: base + path.slice(0, baseLengths[row]) }));
  return (count) =>
    cursor.varints(count).map((id) => {
      if (id >= files.length) throw cursor.damaged(`it refers to data file ${id} of ${files.length}`);
      return files[id];
    });
}

/** The root of the newest version. */
function parseManifest(cursor: Cursor): Subtree {
  cursor.take(16); // The database's id.
  const [kind] = cursor.varints(3); // And the limits of values and nodes.
  if (kind !== 0) throw new RestitchError("unsupported", "numbered OCDBT manifests are not read", cursor);
  cursor.byte(); // The arity of the tree of versions.
  if (cursor.varint() !== 0) cursor.take(4); // A compression, and its level.
  const readFiles = readFileTable(cursor, "");
  const count = readRowCount(cursor);
  cursor.varints(count); // Generations.
  const [heights, files] = [cursor.take(count), readFiles(count)];
  const [positions, lengths] = [cursor.varints(count), cursor.varints(count)];
  const last = count - 1;
  if (!files[last]?.path) throw cursor.damaged("the database is empty, so its save did not finish");
  return { file: files[last], position: positions[last], length: lengths[last], height: heights[last], prefix: "" };
}

/** Gives an interior node's children, or adds a leaf's entries to `values`. */
function parseNode(
  cursor: Cursor,
  { file, height, prefix }: Subtree,
  values: Map<string, ByteRange | Location>,
): Subtree[] {
  if (cursor.byte() !== height) throw cursor.damaged("an OCDBT node is not at the height that its parent gives");
  const readFiles = readFileTable(cursor, file.base);
  const count = readRowCount(cursor);
  const [keys, common] = readStrings(cursor, count, height > 0);
  if (height > 0) {
    const [files, positions, lengths] = [readFiles(count), cursor.varints(count), cursor.varints(count)];
    return keys.map((key, row) => ({
      file: files[row],
      position: positions[row],
      length: lengths[row],
      height: height - 1,
      prefix: prefix + key.slice(0, common[row]),
    }));
  }
  const [lengths, isInFile] = [cursor.varints(count), cursor.varints(count)];
  const files = readFiles(isInFile.filter(Boolean).length);
  const positions = cursor.varints(files.length);
  let next = 0;
  for (const [row, length] of lengths.entries()) {
    const value = isInFile[row]
      ? { file: files[next], position: positions[next++], length }
      : wholeRange(memoryBytes(cursor.take(length), cursor.file));
    values.set(prefix + keys[row], value);
  }
  return [];
}
