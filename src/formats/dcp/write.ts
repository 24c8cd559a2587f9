import { getOrInsert } from "../../collections.ts";
import type { PyDict, PyValue } from "../../encodings/pickle/values.ts";
import { type OutputFile, type Segment, totalLength } from "../../engine/plan.ts";
import { type Path, stepName } from "../../state/entry.ts";
import type { Shape } from "../../tensor/box.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { tensorArchiver, torchArchive } from "../torch/write.ts";
import { INDEX_FILE, type IndexEntry, type ItemPlace } from "./index-file.ts";
import { IndexTable } from "./index-table.ts";
import { pickleIndex } from "./index-writer.ts";

/** An object, or one chunk of a tensor. */
export type Item = { readonly name: string; readonly path: Path } & (
  | { readonly kind: "object"; readonly value: PyValue }
  | { readonly kind: "chunk"; readonly value: Tensor; readonly offset: Shape; readonly globalShape: Shape }
);

export interface DataFile {
  readonly file: OutputFile;
  /** Its share of the index: plain data, an entry for each item. */
  readonly index: Iterable<IndexEntry>;
}

export function dataFileName(rank: number, part = 0): string {
  return `__${rank}_${part}.distcp`;
}

/** `items` is gone through at each use of the file or its index, and may make its chunks anew each time. */
export function dcpDataFile(file: string, items: Iterable<Item>, archiveChunk = tensorArchiver()): DataFile {
  const objects = new Map<Item, Segment[]>();
  const archive = (item: Item): Segment[] =>
    item.kind === "chunk"
      ? archiveChunk(item.name, item.value)
      : getOrInsert(objects, item, () => torchArchive(item.value, () => item.name));
  function* index(): Generator<IndexEntry> {
    let position = 0;
    for (const item of items) {
      const place = { file, position, length: totalLength(archive(item)) };
      position += place.length;
      yield entryOf(item, place);
    }
  }
  function* segments(): Generator<Segment> {
    for (const item of items) for (const segment of archive(item)) yield segment;
  }
  return { file: { name: file, segments: { [Symbol.iterator]: segments } }, index: { [Symbol.iterator]: index } };
}

function entryOf(item: Item, place: ItemPlace): IndexEntry {
  const { name } = item;
  // torch keeps list indexes as integers, and makes every dict key a string.
  const path = item.path.map((step) => (typeof step === "number" ? step : stepName(step)));
  if (item.kind === "object") return { kind: "object", name, path, place };
  const { dtype, shape: size } = item.value;
  return { kind: "tensor", name, path, dtype, shape: item.globalShape, chunks: [{ offset: item.offset, size, place }] };
}

/** The index over the data files' shares. `order` lists the names as they should be listed. */
export function dcpIndexFile(
  shares: Iterable<Iterable<IndexEntry>>,
  order: Iterable<string> = [],
  extras?: PyDict,
): OutputFile {
  const table = new IndexTable();
  for (const name of order) table.reserve(name);
  for (const share of shares) for (const entry of share) table.add(entry);
  return { name: INDEX_FILE, segments: [pickleIndex(table.entries(), extras)] };
}
