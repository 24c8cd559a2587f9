// torch.save's zip form. A DCP item is one of these too.

import { crc32 } from "node:zlib";
import { unpickle } from "../../encodings/pickle/read.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { locateEntries, locateEntry, readDirectory, type ZipEntry } from "../../encodings/zip/read.ts";
import { startsAsZip } from "../../encodings/zip/records.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { FREE_DECODED_BYTES, MAX_COMPRESSION_RATIO, MAX_PICKLE_BYTES, overLimit } from "../../limits.ts";
import { readRange, wholeRange, withHeldEnds } from "../../storage/bytes.ts";
import { whileOpen } from "../../storage/open-file.ts";
import type { ByteRange, ByteSource } from "../../tensor/source.ts";
import { isLegacyTorch, LEGACY_HEAD_BYTES, readLegacy } from "./legacy.ts";
import { type StorageId, type StorageRange, tensorHooks } from "./tensors.ts";

/** The two ends of a file with a few tensors hold all that describes them. */
const END_BYTES = 2 ** 12;

export interface TorchArchive {
  readonly value: PyValue;
  /** By the names under the archive's top folder. */
  readonly records: ReadonlyMap<string, ZipEntry>;
}

export interface TorchReadOptions {
  /** Whether to check the pickle's own CRC. The default is true. */
  check?: boolean;
  /** The same bytes as the archive's, quicker to read for its headers. */
  headers?: ByteSource;
}

/** Whether a file that starts with `head` may be from torch.save. */
export function startsAsTorch(head: Buffer): boolean {
  return startsAsZip(head) || isLegacyTorch(head);
}

/** The saved value, with lazy tensors in it. */
export function readTorchFile(bytes: ByteSource, options?: TorchReadOptions): Promise<PyValue> {
  const read = async (held: ByteSource): Promise<PyValue> => {
    const headers = await withHeldEnds(held, END_BYTES);
    const head = await readRange(headers, 0, Math.min(bytes.size, LEGACY_HEAD_BYTES));
    if (!startsAsTorch(head)) throw new RestitchError("damaged", "it does not begin as a torch.save file does");
    if (!startsAsZip(head)) return readLegacy(bytes, headers);
    return (await readTorchArchive(wholeRange(bytes), { ...options, headers })).value;
  };
  return errorsAbout({ file: bytes.name }, () => whileOpen(bytes, read));
}

export async function readTorchArchive(
  range: ByteRange,
  { check = true, headers = range.bytes }: TorchReadOptions = {},
): Promise<TorchArchive> {
  const archive = { bytes: headers, position: range.position, length: range.length };
  const records = new Map(
    (await readDirectory(archive)).map((entry) => [entry.name.slice(entry.name.indexOf("/") + 1), entry]),
  );
  const readRecord = async (name: string): Promise<Buffer | undefined> => {
    const entry = records.get(name);
    if (!entry) return undefined;
    const limit = Math.min(MAX_PICKLE_BYTES, Math.max(FREE_DECODED_BYTES, MAX_COMPRESSION_RATIO * entry.storedSize));
    if (entry.size > limit) throw overLimit(`${name} is over ${limit} bytes`);
    const { bytes, position, length } = await locateEntry(archive, entry);
    const content = await readRange(bytes, position, length);
    if (check && entry.crc !== 0 && crc32(content) !== entry.crc)
      throw new RestitchError("damaged", `${name} fails its checksum`);
    return content;
  };
  const pickled = await readRecord("data.pkl");
  if (!pickled) throw new RestitchError("unsupported", "it is a zip archive with no data.pkl, so not from torch.save");
  if (records.has("constants.pkl"))
    throw new RestitchError("unsupported", "it is a TorchScript program, not a checkpoint");

  const storages = new Map<string, StorageRange>();
  const stored = [...records].filter(([name]) => name.startsWith("data/"));
  const entries = stored.map(([, entry]) => entry);
  const located = await locateEntries(archive, entries, range.bytes);
  for (const [name, entry] of stored) {
    const { bytes, position, length } = located.get(entry) as ByteRange;
    // torch writes 0 when it was told not to compute checksums.
    storages.set(name, { bytes, position, length, crc: entry.crc || undefined });
  }
  const find = ({ key }: StorageId): StorageRange => {
    const storage = storages.get(`data/${key}`);
    if (!storage) throw new RestitchError("damaged", `storage ${key} is missing from the archive`);
    return storage;
  };
  const isBigEndian = (await readRecord("byteorder"))?.toString() === "big";
  return { value: unpickle(pickled, tensorHooks(find, isBigEndian)), records };
}
