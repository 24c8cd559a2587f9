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
import { type Box, isShape, type Shape, volume } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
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
  ["MetadataIndex", ["fqn", "offset"]],
  ["_StorageInfo", ["relative_path", "offset", "length", "transform_descriptors"]],
]);

const COMPACTING: UnpickleHooks = {
  call: ({ path }, args) => (path === "torch.Size" ? itemsOf(args[0]) : undefined),
  state({ callable }, state) {
    const fields = callable instanceof PyGlobal ? COMPACT_FIELDS.get(callable.name) : undefined;
    return state instanceof Map ? fields?.map((field) => state.get(field) ?? null) : undefined;
  },
};

function malformed(what: string, tensor?: string): RestitchError {
  return new RestitchError("damaged", `the index is malformed: ${what}`, { tensor });
}

function compactFields(record: PyValue): PyValue[] {
  if (record instanceof PyObject && Array.isArray(record.state)) return record.state;
  throw malformed(`${repr(record)} is not a record of a chunk`);
}

export function parseIndex(bytes: Buffer): Index {
  const root = attributesOf(unpickle(bytes, COMPACTING));
  const [described, stored, paths] = ["state_dict_metadata", "storage_data", "planner_data"].map((field) =>
    entriesOf(root?.get(field)),
  );
  if (!root || !described || !stored) throw malformed("it is not a torch.distributed.checkpoint Metadata");

  const places = new Map<PyValue, Map<string, ItemPlace>>();
  for (const [key, value] of stored) {
    const [name, offset] = compactFields(key);
    const [file, position, length, transforms] = compactFields(value);
    if (typeof file !== "string" || !isShape([position, length])) throw malformed("an item has no place", String(name));
    let byOffset = places.get(name);
    if (!byOffset) {
      byOffset = new Map();
      places.set(name, byOffset);
    }
    const place = {
      file,
      position: position as number,
      length: length as number,
      transforms: itemsOf(transforms)?.map(String),
    };
    byOffset.set(itemsOf(offset)?.join() ?? "", place);
  }

  const entries = Array.from(described, ([name, entry]): IndexEntry => {
    if (typeof name !== "string" || !(entry instanceof PyObject)) throw malformed(`${repr(name)} is not an entry`);
    const steps = itemsOf(paths?.get(name));
    const path =
      steps?.length && steps.every((step) => typeof step === "string" || isShape([step]))
        ? (steps as (string | number)[])
        : undefined;
    if (entry.type.endsWith(".BytesStorageMetadata"))
      return { kind: "object", name, path, place: places.get(name)?.get("") };
    return { kind: "tensor", name, path, ...parseTensor(name, entry, places.get(name)) };
  });
  return { entries, extras: new Map([...root].filter(([field]) => !TORCH_FIELDS.includes(field as string))) };
}

function parseTensor(
  name: string,
  entry: PyObject,
  places: Map<string, ItemPlace> | undefined,
): { dtype: DType; shape: Shape; chunks: Chunk[] } {
  const properties = lookup(entry, "properties");
  const [shape, records] = [itemsOf(lookup(entry, "size")), itemsOf(lookup(entry, "chunks"))];
  if (!(properties instanceof PyObject) || !isShape(shape) || !records || !Number.isSafeInteger(16 * volume(shape))) {
    throw malformed("its shape, properties or chunks are missing or impossible", name);
  }
  // torch stores the properties as a state tuple; a constructor call is the form that all its versions load.
  const type = itemsOf(properties.state)?.[0] ?? lookup(properties, "dtype") ?? properties.args[0] ?? null;
  const dtype = dtypeOf(type);
  if (!dtype) throw new RestitchError("unsupported", `its dtype ${repr(type)} is unknown`, { tensor: name });
  const chunks = records.map((record) => {
    const fields = compactFields(record);
    const [offset, size] = [itemsOf(fields[0]), itemsOf(fields[1])];
    if (!isShape(offset) || !isShape(size)) throw malformed("a chunk has no box", name);
    return { offset, size, place: places?.get(offset.join()) };
  });
  return { dtype, shape, chunks };
}

const metadataClass = (name: string): PyGlobal => new PyGlobal("torch.distributed.checkpoint.metadata", name);
const STORAGE_INFO = new PyGlobal("torch.distributed.checkpoint.filesystem", "_StorageInfo");
const [CHUNK, ITEM_KEY] = [metadataClass("ChunkStorageMetadata"), metadataClass("MetadataIndex")];

/** The one form that every torch from 2.1 on loads. */
export function pickleIndex(entries: readonly IndexEntry[]): Buffer {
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
    const chunks = entry.chunks.map(({ offset, size, place }) => {
      const offsets = torchSize(offset);
      store({ fqn, offset: offsets }, place);
      return instance(CHUNK, { offsets, sizes: torchSize(size) });
    });
    const properties = call(metadataClass("TensorProperties"), dtypeGlobal(entry.dtype));
    described.set(
      fqn,
      instance(metadataClass("TensorStorageMetadata"), { properties, size: torchSize(entry.shape), chunks }),
    );
  }
  return pickle(
    instance(metadataClass("Metadata"), { state_dict_metadata: described, planner_data: paths, storage_data: stored }),
  );
}
