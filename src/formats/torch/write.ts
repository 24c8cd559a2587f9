import { crc32 } from "node:zlib";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { layOutZip } from "../../encodings/zip/write.ts";
import type { LateBytes, Segment, Slot } from "../../engine/plan.ts";
import type { Source } from "../../tensor/source.ts";
import { sameElements, type Tensor } from "../../tensor/tensor.ts";
import { spellTensor } from "./tensors.ts";

const VERSION = Buffer.from("3\n");

/** The segments of a torch.save archive of `value`. `nameOf` says what errors should call each tensor in it. */
export function torchArchive(value: PyValue, nameOf: (tensor: Tensor) => string): Segment[] {
  const storages: Slot[] = [];
  // Tied tensors share a storage, so that they are still tied once loaded.
  const keysBySource = new Map<Source | undefined, Map<number | undefined, number[]>>();
  const pickled = pickle(value, (tensor) => {
    const first = tensor.pieces.at(0);
    const byStart = keysBySource.get(first?.source) ?? new Map<number | undefined, number[]>();
    const keys = byStart.get(first?.start) ?? [];
    let key = keys.find((other) => sameElements(storages[other].tensor, tensor));
    if (key === undefined) {
      key = storages.push({ name: nameOf(tensor), tensor, checksum: true }) - 1;
      if (first) keysBySource.set(first.source, byStart.set(first.start, [...keys, key]));
    }
    return spellTensor(tensor, String(key));
  });

  // Small records come first, so that everything after the first storage waits only for checksums.
  const small = [pickled, VERSION];
  const smallCrcs = small.map((bytes) => crc32(bytes));
  const zip = layOutZip([
    { name: "archive/data.pkl", size: pickled.length },
    { name: "archive/version", size: VERSION.length },
    ...storages.map(({ tensor }, key) => ({ name: `archive/data/${key}`, size: tensor.byteLength })),
  ]);
  const late = (render: LateBytes["render"]): LateBytes => ({
    length: render(() => 0).length,
    needs: "earlier",
    render,
  });
  const lead = small.flatMap((bytes, index) => [zip.headers[index], bytes, zip.descriptor(index, smallCrcs[index])]);
  const directory: LateBytes["render"] = (crcOf) => zip.directory([...smallCrcs, ...storages.map(crcOf)]);
  if (storages.length === 0) return [Buffer.concat([...lead, directory(() => 0)])];
  return [
    Buffer.concat([...lead, zip.headers[small.length]]),
    ...storages.flatMap((slot, key) => {
      const index = small.length + key;
      const next: LateBytes["render"] = key + 1 < storages.length ? () => zip.headers[index + 1] : directory;
      return [slot, late((crcOf) => Buffer.concat([zip.descriptor(index, crcOf(slot)), next(crcOf)]))];
    }),
  ];
}
