// `.metadata`: the pickled index of a DCP folder.
import { type UnpickleHooks, unpickle } from "../../encodings/pickle/read.ts";
import {
  attributesOf,
  call,
  entriesOf,
  instance,
  itemsOf,
  lookup,
  type PyDict,
  PyGlobal,
  PyObject,
  PyTuple,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { RestitchError } from "../../errors.ts";
import { repr } from "../../state/repr.ts";
import { readRange } from "../../storage/bytes.ts";
import { type Box, isShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { dtypeGlobal, dtypeOf, torchSize } from "../torch/tensors.ts";

export const INDEX_FILE = ".metadata";

/** Where an item's bytes are. */
export interface ItemPlace {
  readonly file: string;
  readonly position: number;
  readonly length: number;
  /** Such as `stream.zstd/1`. */
  readonly transforms?: readonly string[];
}

export interface Chunk extends Box {
  /** Missing where the index lists a chunk and no item for it. */
  readonly place: ItemPlace | undefined;
}

export type IndexEntry = { readonly name: string; readonly path?: readonly (string | number)[] } & (
  | { readonly kind: "tensor"; readonly dtype: DType; readonly shape: Shape; readonly chunks: readonly Chunk[] }
  | { readonly kind: "object"; readonly place: ItemPlace | undefined }
);

export interface Index {
  readonly entries: readonly IndexEntry[];
  /** Fields that a framework added to torch's. */
  readonly extras: PyDict;
}

const TORCH_FIELDS = ["state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"];

/** The three records that there is one of for each chunk, and the fields to keep of them. */
const COMPACT_FIELDS = new Map([
  ["ChunkStorageMetadata", ["offsets", "sizes"]],
  ["MetadataIndex", ["fqn", "offset", "index"]],
  ["_StorageInfo", ["relative_path", "offset", "length", "transform_descriptors"]],
]);

const COMPACTING: UnpickleHooks = {
  call: ({ path }, args) => (path === "torch.Size" ? itemsOf(args[0]) : undefined),
  compact: ({ name }) => COMPACT_FIELDS.get(name),
};

function malformed(what: string, tensor?: string): RestitchError {
  return new RestitchError("damaged", `the index is malformed: ${what}`, { tensor });
}

function compactFields(record: PyValue): PyValue[] {
  if (Array.isArray(record)) return record;
  throw malformed(`${repr(record)} is not a record of a chunk`);
}

export function parseIndex(bytes: Buffer): Index {
  const root = attributesOf(unpickle(bytes, COMPACTING));
  const [described, stored, paths] = ["state_dict_metadata", "storage_data", "planner_data"].map((field) =>
    entriesOf(root?.get(field)),
  );
  if (!root || !described || !stored) throw malformed("it is not a torch.distributed.checkpoint Metadata");

  const entries = Array.from(described, ([name, entry]): IndexEntry => {
    if (typeof name !== "string" || !(entry instanceof PyObject)) throw malformed(`${repr(name)} is not an entry`);
    const steps = itemsOf(paths?.get(name));
    const path =
      steps?.length && steps.every((step) => typeof step === "string" || isShape([step]))
        ? (steps as (string | number)[])
        : undefined;
    if (entry.type.endsWith(".BytesStorageMetadata")) return { kind: "object", name, path, place: undefined };
    return { kind: "tensor", name, path, ...parseTensor(name, entry) };
  });
  placeItems(entries, stored);
  return { entries, extras: new Map([...root].filter(([field]) => !TORCH_FIELDS.includes(field as string))) };
}

/** Joins each item to its object or chunk, by name and offset. */
function placeItems(entries: readonly IndexEntry[], stored: PyDict): void {
  const byName = new Map<PyValue, IndexEntry>(entries.map((entry) => [entry.name, entry]));
  const byOffset = new Map<IndexEntry, Map<string, Chunk>>();
  const findChunk = (entry: IndexEntry & { kind: "tensor" }, offset: Shape, hint: PyValue): Chunk | undefined => {
    // The chunk's number is only a hint, but one that is nearly always right.
    const hinted = typeof hint === "number" ? entry.chunks[hint] : undefined;
    if (hinted && sameShape(hinted.offset, offset)) return hinted;
    if (!byOffset.has(entry)) byOffset.set(entry, new Map(entry.chunks.map((chunk) => [chunk.offset.join(), chunk])));
    return byOffset.get(entry)?.get(offset.join());
  };
  stored.forEach((value, key) => {
    const item = compactFields(key);
    const fields = compactFields(value);
    const place = {
      file: fields[0],
      position: fields[1],
      length: fields[2],
      transforms: itemsOf(fields[3])?.map(String),
    };
    if (typeof place.file !== "string" || !isShape([place.position, place.length])) {
      throw malformed("an item has no place", String(item[0]));
    }
    const entry = byName.get(item[0]);
    const owner = entry?.kind === "tensor" ? findChunk(entry, (itemsOf(item[1]) ?? []) as Shape, item[2]) : entry;
    if (owner) (owner as { place?: ItemPlace }).place = place as ItemPlace;
  });
}

function parseTensor(name: string, entry: PyObject): { dtype: DType; shape: Shape; chunks: Chunk[] } {
  const properties = lookup(entry, "properties");
  const [shape, records] = [itemsOf(lookup(entry, "size")), itemsOf(lookup(entry, "chunks"))];
  if (!(properties instanceof PyObject) || !isShape(shape) || !records || !Number.isSafeInteger(16 * volume(shape))) {
    throw malformed("its shape, properties or chunks are missing or impossible", name);
  }
  // torch stores the properties as a state tuple; a constructor call is the form that all its versions load.
  const type = itemsOf(properties.state)?.[0] ?? lookup(properties, "dtype") ?? properties.args[0] ?? null;
  const dtype = dtypeOf(type);
  if (!dtype) throw new RestitchError("unsupported", `its dtype ${repr(type)} is unknown`, { tensor: name });
  let previous: Shape = [];
  const chunks = records.map((record) => {
    const fields = compactFields(record);
    const offset: unknown = itemsOf(fields[0]);
    const size: unknown = itemsOf(fields[1]);
    if (!isShape(offset) || !isShape(size)) throw malformed("a chunk has no box", name);
    // Most chunks of a tensor have one size, and can share it.
    if (!sameShape(size, previous)) previous = size;
    return { offset, size: previous, place: undefined };
  });
  return { dtype, shape, chunks };
}

const metadataClass = (name: string): PyGlobal => new PyGlobal("torch.distributed.checkpoint.metadata", name);
const STORAGE_INFO = new PyGlobal("torch.distributed.checkpoint.filesystem", "_StorageInfo");
const [CHUNK, ITEM_KEY] = [metadataClass("ChunkStorageMetadata"), metadataClass("MetadataIndex")];

/** Ours is pickled with protocol 2, and torch's with a later one. */
export async function isFromTorch(index: ByteSource): Promise<boolean> {
  return (await readRange(index, 0, 2))[1] > 2;
}

/** The one form that every torch from 2.1 on loads. */
export function pickleIndex(entries: readonly IndexEntry[], extras: PyDict = new Map()): Buffer {
  const [described, paths, stored]: PyDict[] = [new Map(), new Map(), new Map()];
  const store = (key: Record<string, PyValue>, place: ItemPlace | undefined): void => {
    if (!place) return;
    const info = instance(STORAGE_INFO, { relative_path: place.file, offset: place.position, length: place.length });
    stored.set(instance(ITEM_KEY, key), info);
  };
  for (const entry of entries) {
    const fqn = entry.name;
    paths.set(fqn, new PyTuple(entry.path?.length ? [...entry.path] : [fqn]));
    if (entry.kind === "object") {
      described.set(fqn, instance(metadataClass("BytesStorageMetadata")));
      store({ fqn }, entry.place);
      continue;
    }
    const chunks = entry.chunks.map(({ offset, size, place }, index) => {
      const offsets = torchSize(offset);
      store({ fqn, offset: offsets, index }, place);
      return instance(CHUNK, { offsets, sizes: torchSize(size) });
    });
    const properties = call(metadataClass("TensorProperties"), dtypeGlobal(entry.dtype));
    described.set(
      fqn,
      instance(metadataClass("TensorStorageMetadata"), { properties, size: torchSize(entry.shape), chunks }),
    );
  }
  return pickle(
    instance(metadataClass("Metadata"), {
      state_dict_metadata: described,
      planner_data: paths,
      storage_data: stored,
      ...Object.fromEntries(extras),
    }),
  );
}
