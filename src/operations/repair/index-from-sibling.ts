// Steps of one run store the same items in the same order. Only objects change their length from step to step.

import { groupBy } from "../../collections.ts";
import { unpickle } from "../../encodings/pickle/read.ts";
import { attributesOf, entriesOf, lookup, type PyDict } from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { END, startsAsZip } from "../../encodings/zip/records.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { type ItemPlace, parseIndex } from "../../formats/dcp/index-file.ts";
import { isDcpDataFile } from "../../formats/dcp/read.ts";
import { readTorchArchive } from "../../formats/torch/read.ts";
import { readAll, readRange } from "../../storage/bytes.ts";
import type { Place } from "../../storage/place.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { Tensor } from "../../tensor/tensor.ts";

const WINDOW_BYTES = 2 ** 16;
/** What may lie between a zip's directory and its end record: nothing, or the two ZIP64 records. */
const BEFORE_END = [0, 76];

interface Item extends ItemPlace {
  readonly name: string;
  readonly isObject: boolean;
}

export const MISMATCH_HINT =
  "The sibling must be a step of the same run, saved by the same ranks, and no data file may be lost";

/** A pickled index for the data files in `folder`, with the number of its items. They are yet to be checked against it. */
export async function indexFromSibling(
  folder: Place,
  siblingIndex: ByteSource,
): Promise<{ index: Buffer; items: number }> {
  const pickled = await readAll(siblingIndex);
  const { entries } = errorsAbout({ file: siblingIndex.name }, () => parseIndex(pickled));
  const listed = entries.flatMap((entry) =>
    (entry.kind === "tensor" ? entry.chunks.slice() : [entry]).flatMap(({ place }): Item | [] =>
      place ? { ...place, name: entry.name, isObject: entry.kind === "object" } : [],
    ),
  );
  const byFile = groupBy(listed, ({ file }) => file);
  for (const [name, { size }] of await folder.list()) {
    if (!isDcpDataFile(name) || size === 0 || byFile.has(name)) continue;
    throw mismatch("the sibling's index has no item in it", folder.child(name).path);
  }

  const moved = new Map<string, ItemPlace>();
  for (const [name, items] of byFile) {
    const file = folder.child(name);
    if (!(await file.stat())) throw mismatch("the file is missing", file.path);
    const places = await errorsAbout({ file: file.path }, async () => relocate(await file.open(), items));
    for (const [old, place] of places) moved.set(`${name}\0${old}`, place);
  }

  return { index: moved.size === 0 ? pickled : withPlaces(pickled, moved), items: listed.length };
}

function mismatch(reason: string, file: string, tensor?: string): RestitchError {
  return new RestitchError("damaged", reason, { file, tensor, hint: MISMATCH_HINT });
}

/** The items of one file that are not where the sibling has them, by their position there. */
async function relocate(bytes: ByteSource, items: Item[]): Promise<Map<number, ItemPlace>> {
  const moved = new Map<number, ItemPlace>();
  let [shift, end, last] = [0, 0, 0];
  for (const item of items.sort((a, b) => a.position - b.position)) {
    const position = item.position + shift;
    const isArchive = item.isObject && !item.transforms?.length;
    const length = isArchive ? await zipLength(bytes, position) : item.length;
    if (length === undefined) throw mismatch(`no complete object begins at byte ${position}`, bytes.name, item.name);
    // DCP never stores a bare tensor as an object.
    if (isArchive && (await readTorchArchive({ bytes, position, length })).value instanceof Tensor)
      throw mismatch("it is a tensor, and the sibling's is an object", bytes.name, item.name);
    if (shift !== 0 || length !== item.length) moved.set(item.position, { ...item, position, length });
    shift += length - item.length;
    [end, last] = [position + length, position];
  }
  // A safetensors image is longer than its items, and its reader checks that it fills the file.
  if (end > bytes.size || (end < bytes.size && startsAsZip(await readRange(bytes, last, 4)))) {
    throw mismatch(`it has ${bytes.size} bytes, and the sibling's items need ${end}`, bytes.name);
  }
  return moved;
}

/** Finds the end record that agrees with this start, since a zip does not say its length up front. */
async function zipLength(bytes: ByteSource, start: number): Promise<number | undefined> {
  const signature = Buffer.alloc(4);
  signature.writeUInt32LE(END.signature);
  for (let base = start; base < bytes.size; base += WINDOW_BYTES) {
    const window = await readRange(bytes, base, Math.min(WINDOW_BYTES + END.length, bytes.size - base));
    if (base === start && !startsAsZip(window)) break;
    for (
      let at = window.indexOf(signature);
      at >= 0 && at + END.length <= window.length;
      at = window.indexOf(signature, at + 1)
    ) {
      const directoryEnd = window.readUInt32LE(at + 12) + window.readUInt32LE(at + 16);
      if (BEFORE_END.includes(base + at - start - directoryEnd)) return base + at - start + END.length;
    }
  }
  return undefined;
}

/** Changes the places alone, so that whatever a framework added to the index stays. */
function withPlaces(pickled: Buffer, moved: ReadonlyMap<string, ItemPlace>): Buffer {
  const root = unpickle(pickled);
  for (const record of new Set(entriesOf(lookup(root, "storage_data"))?.values())) {
    const fields = attributesOf(record) as PyDict;
    const place = moved.get(`${fields.get("relative_path")}\0${fields.get("offset")}`);
    if (!place) continue;
    fields.set("offset", place.position).set("length", place.length);
  }
  return pickle(root);
}
