// A tree item: `_METADATA` lists its leaves, and says where each one's value is.
import { mapConcurrently } from "../../concurrency.ts";
import { float, lookup, PyTuple, type PyValue } from "../../encodings/pickle/values.ts";
import { readInto } from "../../engine/read.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_STATE_DEPTH, overLimit } from "../../limits.ts";
import { type Entry, entryAt, nameOf } from "../../state/entry.ts";
import { isJsonObject, type JsonObject, readJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { isComplex, isFloat } from "../../tensor/dtype.ts";
import { elementReader } from "../../tensor/elements.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { readAggregate } from "./aggregate.ts";
import { AGGREGATE_FILE, MANIFEST_FILE, STRINGS_FILE, TREE_FILE } from "./files.ts";
import { openOcdbt } from "./ocdbt.ts";
import { folderStore, missingFile } from "./store.ts";
import { ZarrReader } from "./zarr.ts";
import { field } from "./zarr-header.ts";

export const KEY_TYPE = { index: 1, name: 2 };

const EMPTY_NODES = new Map<string, () => PyValue>([
  ["None", () => null],
  ["Dict", () => new Map()],
  ["List", () => []],
  ["Tuple", () => new PyTuple([])],
  ["NamedTuple", () => new PyTuple([])],
]);

interface Leaf {
  readonly path: (string | number)[];
  readonly type: string;
  readonly isAggregated: boolean;
}

export interface Item {
  readonly entries: readonly Entry[];
  readonly losses?: readonly string[];
  readonly warnings?: readonly string[];
  readonly customMetadata?: unknown;
}

async function present(file: Place): Promise<Place> {
  if (await file.stat()) return file;
  throw missingFile(file);
}

export async function readJson(file: Place): Promise<JsonObject> {
  return readJsonObject(await present(file));
}

function once<T>(make: () => Promise<T>): () => Promise<T> {
  let made: Promise<T> | undefined;
  return () => {
    made ??= make();
    return made;
  };
}

/** `above` goes before the path of each entry. */
export async function readTree(folder: Place, above: readonly string[]): Promise<Item> {
  const metadata = await readJson(folder.child(TREE_FILE));
  const leaves = leavesOf(metadata, folder.child(TREE_FILE).path);
  const strings = once(() => readJson(folder.child(STRINGS_FILE)));
  const aggregate = once(async () => readAggregate(await (await present(folder.child(AGGREGATE_FILE))).open()));
  let arrays: ZarrReader | undefined;
  const openArrays = once(async () => {
    const isOcdbt = metadata.use_ocdbt ?? (await folder.child(MANIFEST_FILE).stat());
    arrays = new ZarrReader(isOcdbt ? await openOcdbt(folder) : folderStore(folder), {
      isZarr3: metadata.use_zarr3 === true,
      storesZeros: metadata.store_array_data_equal_to_fill_value === true,
    });
    return arrays;
  });

  const storedValue = async ({ path, type, isAggregated }: Leaf): Promise<PyValue | undefined> => {
    const [name, empty] = [nameOf(path), EMPTY_NODES.get(type)];
    if (empty) return empty();
    if (!isAggregated && type !== "string") return (await openArrays()).read(name);
    const value = isAggregated ? leafAt(await aggregate(), path) : (await strings())[name];
    const isSound = isAggregated ? value !== undefined && !isPlaceholder(value) : typeof value === "string";
    if (isSound) return value as PyValue;
    const file = folder.child(isAggregated ? AGGREGATE_FILE : STRINGS_FILE).path;
    throw new RestitchError("damaged", "its value is missing", { file, tensor: name });
  };
  const entries = await mapConcurrently(leaves, async (leaf) => {
    const value = await storedValue(leaf);
    if (value === undefined) return [];
    const entry = entryAt([...above, ...leaf.path], value);
    return leaf.type === "scalar" ? { ...entry, value: await asPythonScalar(entry, folder) } : entry;
  });
  const quoted = (name: string): string => JSON.stringify(nameOf([...above, name]));
  return {
    entries: entries.flat(),
    losses: Array.from(
      arrays?.unreadable ?? [],
      ([name, dtype]) => `${quoted(name)} is left out, since its dtype ${JSON.stringify(dtype)} is not read`,
    ).sort(),
    warnings: Array.from(
      arrays?.doubtful ?? [],
      (name) => `${quoted(name)} lacks chunk files, which are read as zeros: this release of Orbax leaves those out`,
    ).sort(),
    customMetadata: metadata.custom_metadata,
  };
}

function leavesOf({ tree_metadata: tree }: JsonObject, file: string): Leaf[] {
  if (!isJsonObject(tree)) throw new RestitchError("damaged", "it has no tree_metadata", { file });
  const leaves = Object.entries(tree);
  return leaves.map(([label, leaf]) => {
    const [keys, type] = [field(leaf, "key_metadata"), field(leaf, "value_metadata", "value_type")];
    const damaged = (): RestitchError =>
      new RestitchError("damaged", "it has no sound keys and value type", { file, tensor: label });
    if (!Array.isArray(keys) || keys.length === 0 || typeof type !== "string") throw damaged();
    if (keys.length > MAX_STATE_DEPTH) throw overLimit(`the tree is nested over ${MAX_STATE_DEPTH} deep`, file);
    const path = keys.map((step) => {
      const key = field(step, "key");
      if (typeof key !== "string") throw damaged();
      if (field(step, "key_type") !== KEY_TYPE.index) return key;
      if (!/^(0|[1-9]\d{0,6})$/.test(key)) throw damaged();
      return Number(key);
    });
    return { path, type, isAggregated: field(leaf, "value_metadata", "skip_deserialize") === true };
  });
}

/** Flax stores a list as a dict of its indexes, and `_METADATA` spells every key as a string. */
function leafAt(tree: PyValue, path: Leaf["path"]): PyValue | undefined {
  let found: PyValue | undefined = tree;
  for (const step of path) {
    const spellings = [String(step), Number(step)].map((key) => lookup(found, key));
    found = spellings.find((value) => value !== undefined);
  }
  if (lookup(found, "__msgpack_chunked_array__") === undefined) return found;
  throw new RestitchError("unsupported", "arrays that Flax cut into parts are not read", { tensor: nameOf(path) });
}

function isPlaceholder(value: unknown): boolean {
  return typeof value === "string" && value.startsWith("PLACEHOLDER://");
}

/** A Python number is stored as an array with no axes. */
async function asPythonScalar({ name, value }: Entry, folder: Place): Promise<PyValue> {
  if (!(value instanceof Tensor) || value.shape.length > 0 || isComplex(value.dtype)) return value;
  const into = new Uint8Array(value.byteLength);
  await readInto([{ name, tensor: value, into }], { origin: folder.path, threads: 1 });
  const element = elementReader(value.dtype, into)(0) as boolean | number | bigint;
  return isFloat(value.dtype) ? float(element as number) : element;
}
