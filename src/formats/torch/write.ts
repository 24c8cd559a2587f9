import { crc32 } from "node:zlib";
import { getOrInsert } from "../../collections.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { layOutZip } from "../../encodings/zip/write.ts";
import { combineCrc } from "../../engine/crc-combine.ts";
import { type LateBytes, type Segment, type Slot, totalLength } from "../../engine/plan.ts";
import { AliasMap } from "../../state/aliases.ts";
import { sameShape } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { spellTensor } from "./tensors.ts";

const VERSION = Buffer.from("3\n");

/** Further small records, by name. torch.load passes over them. */
type Records = Readonly<Record<string, Buffer>>;

/**
 * A flat tensor, for `torchArchive` alone, that is the row-major elements of others end to end. Flattening them would
 * make a piece of every row of a column shard, so it has no pieces, and each part is a slot of its own.
 */
export class JoinedTensor extends Tensor {
  readonly parts: readonly Slot[];

  constructor(dtype: DType, parts: readonly Slot[]) {
    super(dtype, [parts.reduce((count, { tensor }) => count + tensor.count, 0)], []);
    this.parts = parts.map((part) => ({ ...part, checksum: true }));
  }
}

function joinedCrc(slots: readonly Slot[], crcOf: (slot: Slot) => number): number {
  if (slots.length === 1) return crcOf(slots[0]);
  return slots.reduce((crc, slot) => combineCrc(crc, crcOf(slot), slot.tensor.byteLength), 0);
}

/**
 * The segments of a torch.save archive of `value`. `nameOf` says what errors should call each tensor in it. Those in
 * `apart` share their storage with no other.
 */
export function torchArchive(
  value: PyValue,
  nameOf: (tensor: Tensor) => string,
  apart?: ReadonlySet<Tensor>,
  records?: Records,
): Segment[] {
  const storages: (readonly Slot[])[] = [];
  // Tied tensors share a storage, so that they are still tied once loaded.
  const keys = new AliasMap<number>();
  const pickled = pickle(value, (tensor) => {
    if (tensor instanceof JoinedTensor) return spellTensor(tensor, String(storages.push(tensor.parts) - 1));
    const store = (): number => storages.push([{ name: nameOf(tensor), tensor, checksum: true }]) - 1;
    return spellTensor(tensor, String(apart?.has(tensor) ? store() : (keys.get(tensor) ?? keys.add(tensor, store()))));
  });
  return framing(pickled, storages.map(totalLength), records)(storages);
}

/** Gives the archives of lone tensors. Those of one dtype and shape share every byte but their data and its CRC. */
export function tensorArchiver(): (name: string, tensor: Tensor) => Segment[] {
  const framings = new Map<string, Framing>();
  const framingOf = ({ dtype, shape, byteLength }: Tensor): Framing =>
    getOrInsert(framings, `${dtype} ${shape}`, () => {
      // It is stored as a plain tensor, even if it was read as a Parameter.
      const plain = new Tensor(dtype, shape, []);
      const pickled = pickle(plain, () => spellTensor(plain, "0"));
      return framing(pickled, [byteLength]);
    });
  let latest: { tensor: Tensor; frame: Framing } | undefined;
  return (name, tensor) => {
    if (latest?.tensor.dtype !== tensor.dtype || !sameShape(latest.tensor.shape, tensor.shape))
      latest = { tensor, frame: framingOf(tensor) };
    return latest.frame([[{ name, tensor, checksum: true }]]);
  };
}

/** Puts an archive's records around its storages. */
type Framing = (storages: readonly (readonly Slot[])[]) => Segment[];

function framing(pickled: Buffer, storageSizes: readonly number[], further: Records = {}): Framing {
  // Small records come first, so that everything after the first storage waits only for checksums.
  const records = { "data.pkl": pickled, version: VERSION, ...further };
  const small = Object.values(records);
  const smallCrcs = small.map((bytes) => crc32(bytes));
  const zip = layOutZip([
    ...Object.entries(records).map(([name, { length }]) => ({ name: `archive/${name}`, size: length })),
    ...storageSizes.map((size, key) => ({ name: `archive/data/${key}`, size })),
  ]);
  const afterRecord = (index: number, crcOfStorage: (key: number) => number): Buffer =>
    zip.after(index, (member) => smallCrcs[member] ?? crcOfStorage(member - small.length));
  const head = Buffer.concat([
    zip.firstHeader,
    ...small.flatMap((bytes, index) => [bytes, afterRecord(index, () => 0)]),
  ]);
  const lengths = storageSizes.map((_, key) => afterRecord(small.length + key, () => 0).length);
  return (storages) => {
    const segments: Segment[] = [head];
    for (const [key, slots] of storages.entries()) {
      const render: LateBytes["render"] = (crcOf) =>
        afterRecord(small.length + key, (other) => joinedCrc(storages[other], crcOf));
      for (const slot of slots) segments.push(slot);
      segments.push({ length: lengths[key], needs: "earlier", render });
    }
    return segments;
  };
}
