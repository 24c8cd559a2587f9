import type { PyDict, PyValue } from "../../encodings/pickle/values.ts";
import { type OutputFile, type Segment, totalLength } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { type Path, stepName } from "../../state/entry.ts";
import { fitsIn, formatBox, formatShape, type Shape } from "../../tensor/box.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { tensorArchiver, torchArchive } from "../torch/write.ts";
import { type Chunk, INDEX_FILE, type IndexEntry } from "./index-file.ts";
import { pickleIndex } from "./index-writer.ts";

/** An object, or one chunk of a tensor. */
export type Item = { readonly name: string; readonly path: Path } & (
  | { readonly kind: "object"; readonly value: PyValue }
  | { readonly kind: "chunk"; readonly value: Tensor; readonly offset: Shape; readonly globalShape: Shape }
);

export interface DataFile {
  readonly file: OutputFile;
  /** Its share of the index: plain data, an entry for each item. */
  readonly index: IndexEntry[];
}

export function dataFileName(rank: number, part = 0): string {
  return `__${rank}_${part}.distcp`;
}

export function dcpDataFile(file: string, items: readonly Item[]): DataFile {
  const segments: Segment[] = [];
  const archiveChunk = tensorArchiver();
  let position = 0;
  const index = items.map((item): IndexEntry => {
    const archive =
      item.kind === "chunk" ? archiveChunk(item.name, item.value) : torchArchive(item.value, () => item.name);
    const place = { file, position, length: totalLength(archive) };
    position += place.length;
    for (const segment of archive) segments.push(segment);
    // torch keeps list indexes as integers, and makes every dict key a string.
    const named = {
      name: item.name,
      path: item.path.map((step) => (typeof step === "number" ? step : stepName(step))),
    };
    if (item.kind === "object") return { kind: "object", ...named, place };
    const { dtype, shape: size } = item.value;
    return { kind: "tensor", ...named, dtype, shape: item.globalShape, chunks: [{ offset: item.offset, size, place }] };
  });
  return { file: { name: file, segments }, index };
}

/** The index over the data files' shares. `order` lists the names as they should be listed. */
export function dcpIndexFile(
  shares: Iterable<readonly IndexEntry[]>,
  order: Iterable<string> = [],
  extras?: PyDict,
): OutputFile {
  const entries = new Map<string, IndexEntry | undefined>(Array.from(order, (name) => [name, undefined]));
  for (const share of shares) {
    for (const entry of share) {
      const known = entries.get(entry.name);
      if (known?.kind === "tensor" && entry.kind === "tensor") (known.chunks as Chunk[]).push(...entry.chunks);
      else entries.set(entry.name, entry.kind === "tensor" ? { ...entry, chunks: [...entry.chunks] } : entry);
    }
  }
  const listed = [...entries.values()].filter((entry) => entry !== undefined);
  for (const entry of listed) {
    const stray = entry.kind === "tensor" && entry.chunks.find((chunk) => !fitsIn(chunk, entry.shape));
    if (!stray) continue;
    const reason = `its chunk ${formatBox(stray)} does not fit its shape ${formatShape(entry.shape)}`;
    throw new RestitchError("invalid", reason, { tensor: entry.name });
  }
  return { name: INDEX_FILE, segments: [pickleIndex(listed, extras)] };
}
