import { RestitchError } from "../../errors.ts";
import { MAX_HEADER_BYTES } from "../../limits.ts";
import { cutShort, readRange } from "../../storage/bytes.ts";
import { isJsonObject, type JsonObject, parseJsonObject } from "../../storage/json.ts";
import { formatShape, isShape, volume } from "../../tensor/box.ts";
import { itemSize } from "../../tensor/dtype.ts";
import type { ByteSource, StoredSource } from "../../tensor/source.ts";
import { type Tensor, tensorOver } from "../../tensor/tensor.ts";
import { readChecksums } from "./checksums.ts";
import { DTYPES_BY_CODE, METADATA_KEY, PAIRED } from "./dtypes.ts";

export interface Safetensors {
  /** In the order of the header. */
  readonly tensors: ReadonlyMap<string, Tensor>;
  readonly metadata: ReadonlyMap<string, string>;
}

export function startsAsSafetensors(head: Buffer): boolean {
  return head.length > 8 && head[8] === 0x7b && head.readUInt32LE(4) === 0;
}

/** Reads the image that runs from `position` to the end of the file, and checks that its tensors fill it exactly. */
export async function readSafetensors(bytes: ByteSource, position = 0, { check = true } = {}): Promise<Safetensors> {
  const file = bytes.name;
  const head = await readRange(bytes, position, 9);
  const headerLength = head.readUInt32LE(0);
  if (!startsAsSafetensors(head))
    throw new RestitchError("damaged", "it does not begin as a safetensors file does", { file });
  if (headerLength > MAX_HEADER_BYTES) {
    const reason = `its header claims ${headerLength} bytes, over the limit of ${MAX_HEADER_BYTES}`;
    throw new RestitchError("damaged", reason, { file });
  }
  const text = await readRange(bytes, position + 8, headerLength);
  const header = parseJsonObject(text.toString(), file);
  const crcs = readChecksums(text, file, check);
  const dataAt = position + 8 + headerLength;
  const entries = Object.entries(header)
    .filter(([name]) => name !== METADATA_KEY)
    .map(([name, entry]) => parseEntry(name, entry, bytes, dataAt));

  let end = dataAt;
  const ordered = entries.toSorted(
    (a, b) => a.source.position - b.source.position || a.source.length - b.source.length,
  );
  for (const [index, entry] of ordered.entries()) {
    const { name, source } = entry;
    if (crcs) entry.source = { ...source, crc: crcs[index] };
    if (source.position !== end) {
      const reason = `its data starts at byte ${source.position}, not ${end}`;
      throw new RestitchError("damaged", reason, { file, tensor: name });
    }
    end += source.length;
    if (end > bytes.size) throw cutShort(file, end, bytes.size, name);
  }
  if (end < bytes.size)
    throw new RestitchError("damaged", `${bytes.size - end} bytes follow the last tensor`, { file });
  const metadata = Object.entries(header[METADATA_KEY] ?? {}).map(
    ([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)] as const,
  );
  return {
    tensors: new Map(entries.map(({ name, source, shape }) => [name, tensorOver(source, shape)])),
    metadata: new Map(metadata),
  };
}

function parseEntry(
  name: string,
  entry: unknown,
  bytes: ByteSource,
  dataAt: number,
): { name: string; source: StoredSource; shape: readonly number[] } {
  const where = { file: bytes.name, tensor: name };
  const fields: JsonObject = isJsonObject(entry) ? entry : {};
  const { dtype: code, shape: stored, data_offsets: range } = fields;
  if (typeof code !== "string" || !isShape(stored) || !isShape(range) || range.length !== 2) {
    throw new RestitchError("damaged", "its entry in the header is malformed", where);
  }
  const dtype = DTYPES_BY_CODE.get(code);
  if (!dtype) throw new RestitchError("unsupported", `its dtype ${code} is unknown`, where);
  const shape = dtype === PAIRED ? [...stored.slice(0, -1), (stored.at(-1) ?? 1) / 2] : stored;
  const length = range[1] - range[0];
  if (!isShape(shape) || length !== volume(shape) * itemSize(dtype)) {
    throw new RestitchError("damaged", `${length} bytes cannot be ${code} ${formatShape(stored)}`, where);
  }
  return { name, shape, source: { kind: "stored", dtype, bytes, position: dataAt + range[0], length } };
}
