// torch.save's form before 1.6: five pickles in a row, then each storage after its element count.
import { survey } from "../../encodings/pickle/opcodes.ts";
import { unpickle } from "../../encodings/pickle/read.ts";
import { itemsOf, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_PICKLE_BYTES } from "../../limits.ts";
import { cutShort, readRange } from "../../storage/bytes.ts";
import { itemSize } from "../../tensor/dtype.ts";
import type { ByteRange, ByteSource } from "../../tensor/source.ts";
import { type StorageId, storageIdOf, tensorHooks } from "./tensors.ts";

export const LEGACY_HEAD_BYTES = 32;
/** The first pickle is this number. */
const MAGIC = Buffer.from("8a0a6cfc9c46f9206aa85019", "hex");
const [OBJECT, STORAGE_KEYS, PICKLE_COUNT] = [3, 4, 5];

export function isLegacyTorch(head: Buffer): boolean {
  return head[0] === 0x80 && head.subarray(0, LEGACY_HEAD_BYTES).includes(MAGIC);
}

/** Nothing says how long the pickles are, so this reads more until they end. The last start is that of the data. */
async function readPickles(bytes: ByteSource): Promise<{ head: Buffer; starts: number[] }> {
  for (let length = 2 ** 16; length <= MAX_PICKLE_BYTES; length *= 4) {
    const head = await readRange(bytes, 0, Math.min(length, bytes.size));
    const starts = [0];
    for (let end = survey(head)?.end; end !== undefined; end = survey(head, end)?.end) {
      if (starts.push(end) > PICKLE_COUNT) return { head, starts };
    }
    if (length >= bytes.size) throw new RestitchError("damaged", "the file is truncated: it ends inside a pickle");
  }
  throw new RestitchError("unsupported", `its pickles are over ${MAX_PICKLE_BYTES} bytes`);
}

/** `headers` is the same bytes, quicker to read for now. */
export async function readLegacy(bytes: ByteSource, headers: ByteSource): Promise<PyValue> {
  const { head, starts } = await readPickles(headers);
  // Only the object knows each storage's element size, so it is read once to place the storages and once to use them.
  const ids = new Map<PyValue, StorageId>();
  const persistent = (persistentId: PyValue): undefined => {
    const id = storageIdOf(persistentId);
    if (id) ids.set(id.key, id);
  };
  unpickle(head, { persistent }, starts[OBJECT]);

  const ranges = new Map<string, ByteRange>();
  let position = starts[PICKLE_COUNT];
  for (const key of itemsOf(unpickle(head, {}, starts[STORAGE_KEYS])) ?? []) {
    const id = ids.get(key);
    const count = Number((await readRange(headers, position, 8)).readBigInt64LE());
    if (!id || count * itemSize(id.dtype) !== id.byteLength) {
      throw new RestitchError("damaged", `the storage at byte ${position} is not the one that the pickle describes`);
    }
    ranges.set(id.key, { bytes, position: position + 8, length: id.byteLength });
    position += 8 + id.byteLength;
  }
  if (position > bytes.size) throw cutShort(bytes.name, position, bytes.size);
  const hooks = tensorHooks(({ key }) => {
    const range = ranges.get(key);
    if (!range) throw new RestitchError("damaged", `storage ${key} is missing from the file`);
    return range;
  });
  return unpickle(head, hooks, starts[OBJECT]);
}
