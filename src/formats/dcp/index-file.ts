// `.metadata`: the pickled index of a DCP folder.
import { type UnpickleHooks, unpickle } from "../../encodings/pickle/read.ts";
import {
  attributesOf,
  entriesOf,
  itemsOf,
  lookup,
  type PyDict,
  PyObject,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import { withWasmMemory } from "../../engine/address-space.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { repr } from "../../state/repr.ts";
import { memoryBytes, readAll, readRange } from "../../storage/bytes.ts";
import type { Place } from "../../storage/place.ts";
import { isShape, type Shape, volume } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { dtypeOf } from "../torch/tensors.ts";
import { type Chunk, ChunkTable, type ItemPlace, type Rows, type Sharding } from "./chunk-table.ts";
import { NO_ID, Records, type Run } from "./columns.ts";
import { IndexScanner } from "./index-scanner.ts";

export type { Chunk, ItemPlace };

export const INDEX_FILE = ".metadata";
const WINDOW_BYTES = 2 ** 21;
/** A shorter index is parsed before the scanner would have started. */
const MIN_STREAMED_BYTES = 2 ** 15;

/** An array, or rows of a table that become objects when they are asked for. */
export interface ChunkList {
  readonly sharding?: Sharding;
  slice(): Chunk[];
  at(number: number): Chunk | undefined;
}

export type IndexEntry = { readonly name: string; readonly path?: readonly (string | number)[] } & (
  | { readonly kind: "tensor"; readonly dtype: DType; readonly shape: Shape; readonly chunks: ChunkList }
  | { readonly kind: "object"; readonly place: ItemPlace | undefined }
);

export interface Index {
  readonly entries: readonly IndexEntry[];
  /** The data files that its items lie in. */
  readonly files: readonly string[];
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

/** A tensor whose chunks stay in a table. */
class TensorInIndex {
  readonly kind = "tensor";
  readonly name: string;
  readonly path: IndexEntry["path"];
  readonly dtype: DType;
  readonly shape: Shape;
  readonly rows: Rows;
  readonly #table: ChunkTable;

  constructor(name: string, path: IndexEntry["path"], entry: PyObject, records: Records, table: ChunkTable) {
    const { dtype, shape, sharding } = parseTensor(name, entry, records);
    this.name = name;
    this.path = path;
    this.dtype = dtype;
    this.shape = shape;
    this.rows = table.addTensor(sharding);
    this.#table = table;
  }

  get chunks(): ChunkList {
    return this;
  }

  get sharding(): Sharding {
    return this.rows.sharding;
  }

  slice(): Chunk[] {
    const chunks = new Array<Chunk>(this.rows.count);
    for (let number = 0; number < chunks.length; number++) chunks[number] = this.at(number);
    return chunks;
  }

  at(number: number): Chunk {
    return this.#table.chunkAt(this.rows, number);
  }
}

/** An index that cannot be streamed, because it is unusual or damaged, is parsed whole, which also names any fault. */
export async function readIndex(source: ByteSource, minStreamed = MIN_STREAMED_BYTES): Promise<Index> {
  if (source.size < minStreamed) return parseIndex(await readAll(source));
  // A remote file is fetched in one request.
  const whole = source.address && source.size > WINDOW_BYTES ? undefined : await readAll(source);
  try {
    return await streamIndex(whole ? memoryBytes(whole) : source);
  } catch (error) {
    if (!(error instanceof RestitchError) || error.code === "io") throw error;
    return parseIndex(whole ?? (await readAll(source)));
  }
}

export async function streamIndex(source: ByteSource, windowBytes = WINDOW_BYTES): Promise<Index> {
  const scanner = withWasmMemory(() => new IndexScanner());
  if (!scanner) throw new RestitchError("unsupported", "an index cannot be streamed without WebAssembly");
  const buffer = Buffer.allocUnsafe(Math.min(windowBytes, source.size));
  for (let position = 0; !scanner.rest; ) {
    const window = buffer.subarray(0, source.size - position);
    await source.read(window, position);
    position += scanner.scan(window, position + window.length === source.size);
  }
  const { records } = scanner;
  const persistent = (id: PyValue): PyValue => {
    const value = records.ids.values[id as number];
    return Array.isArray(value) ? [...value] : value;
  };
  const index = indexOf(unpickle(scanner.rest, { ...COMPACTING, persistent }), records);
  if (records.runs.size > 0) throw malformed("it has records outside its tensors and items");
  return index;
}

export function parseIndex(bytes: Buffer): Index {
  return indexOf(unpickle(bytes, COMPACTING), new Records());
}

function indexOf(metadata: PyValue, records: Records): Index {
  if (metadata instanceof PyObject && metadata.type.startsWith("bytecheckpoint.")) {
    throw new RestitchError("unsupported", "it is a ByteCheckpoint save, which resembles DCP and cannot be read", {
      hint: "Merge it into one file with ByteCheckpoint's own tool, and give that",
    });
  }
  const root = attributesOf(metadata);
  const [described, stored, paths] = ["state_dict_metadata", "storage_data", "planner_data"].map((field) =>
    entriesOf(root?.get(field)),
  );
  if (!root || !described || !stored) throw malformed("it is not a torch.distributed.checkpoint Metadata");

  const table = new ChunkTable(records);
  const entries = Array.from(described, ([name, entry]): IndexEntry => {
    if (typeof name !== "string" || !(entry instanceof PyObject)) throw malformed(`${repr(name)} is not an entry`);
    const steps = itemsOf(paths?.get(name));
    const path =
      steps?.length && steps.every((step) => typeof step === "string" || isShape([step]))
        ? (steps as (string | number)[])
        : undefined;
    if (entry.type.endsWith(".BytesStorageMetadata")) return { kind: "object", name, path, place: undefined };
    return new TensorInIndex(name, path, entry, records, table);
  });
  placeItems(entries, stored, records, table);
  const extras = new Map([...root].filter(([field]) => !TORCH_FIELDS.includes(field as string)));
  return { entries, files: table.files(), extras };
}

/** Joins each item to its object or chunk, by name and offset. */
function placeItems(entries: readonly IndexEntry[], stored: PyDict, records: Records, table: ChunkTable): void {
  const byNameId = new Array<IndexEntry | undefined>(records.ids.values.length);
  for (const entry of entries) byNameId[records.ids.ofText(entry.name)] = entry;
  for (const [key, value] of stored) {
    const { first, count } = records.claim(key, "items") ?? addItem(key, value, records);
    for (let item = first; item < first + count; item++) {
      const entry = byNameId[records.items.name.get(item)];
      if (entry instanceof TensorInIndex) table.join(entry.rows, item);
      else if (entry) (entry as { place?: ItemPlace }).place = table.placeOf(item);
    }
  }
  table.endJoining();
}

function addItem(key: PyValue, value: PyValue, { ids, items }: Records): Run {
  const [name, offsets, hint] = compactFields(key);
  const [file, position, length, descriptors] = compactFields(value);
  if (typeof file !== "string" || !isShape([position, length])) throw malformed("an item has no place", String(name));
  const offset: unknown = itemsOf(offsets) ?? [];
  const transforms = itemsOf(descriptors)?.map(String);
  const first = items.name.length;
  if (transforms) items.transforms.set(first, transforms);
  items.push(
    typeof name === "string" ? ids.ofText(name) : NO_ID,
    isShape(offset) ? ids.ofShape(offset) : NO_ID,
    typeof hint === "number" ? hint : -1,
    ids.ofText(file),
    position as number,
    length as number,
  );
  return { kind: "items", first, count: 1 };
}

function parseTensor(
  name: string,
  entry: PyObject,
  records: Records,
): { dtype: DType; shape: Shape; sharding: Sharding } {
  const properties = lookup(entry, "properties");
  const [shape, listed] = [itemsOf(lookup(entry, "size")), itemsOf(lookup(entry, "chunks"))];
  if (!(properties instanceof PyObject) || !isShape(shape) || !listed || !Number.isSafeInteger(16 * volume(shape))) {
    throw malformed("its shape, properties or chunks are missing or impossible", name);
  }
  // torch stores the properties as a state tuple; a constructor call is the form that all its versions load.
  const type = itemsOf(properties.state)?.[0] ?? lookup(properties, "dtype") ?? properties.args[0] ?? null;
  const dtype = dtypeOf(type);
  if (!dtype) throw new RestitchError("unsupported", `its dtype ${repr(type)} is unknown`, { tensor: name });
  const { ids, chunks } = records;
  const sharding: number[] = [];
  for (const record of listed) {
    const run = records.claim(record, "chunks");
    if (run) {
      for (let row = run.first; row < run.first + run.count; row++)
        sharding.push(chunks.offset.get(row), chunks.size.get(row));
      continue;
    }
    const [offset, size]: unknown[] = compactFields(record).map(itemsOf);
    if (!isShape(offset) || !isShape(size)) throw malformed("a chunk has no box", name);
    sharding.push(ids.ofShape(offset), ids.ofShape(size));
  }
  return { dtype, shape, sharding };
}

/** Ours is pickled with protocol 2, and torch's with a later one. */
export async function isFromTorch(index: ByteSource): Promise<boolean> {
  return (await readRange(index, 0, 2))[1] > 2;
}

/** The scanner passes over Megatron's save plans, which only its own indexes have. */
export async function checkSavePlans(index: Place): Promise<void> {
  const bytes = await index.open();
  if (bytes.size < MIN_STREAMED_BYTES || !(await isFromTorch(bytes))) return;
  await errorsAbout({ file: index.path }, async () => unpickle(await readAll(bytes), COMPACTING));
}
