// `metadata.pkl`: the files of each item that has a resharder, and how its tensors are cut.
import { unpickle } from "../../encodings/pickle/read.ts";
import { entriesOf, itemsOf, lookup, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { attempt, errorsAbout, RestitchError } from "../../errors.ts";
import { MAX_PICKLE_BYTES, MAX_RANKS, MAX_STATE_DEPTH, overLimit } from "../../limits.ts";
import { nameOf, type Path } from "../../state/entry.ts";
import { readAll } from "../../storage/bytes.ts";
import type { Place } from "../../storage/place.ts";
import { formatShape, isShape, type Shape, sameShape, unravel, volume } from "../../tensor/box.ts";
import { assemble } from "../../tensor/primitives.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { type MeshCut, orderCuts, placeShard } from "../fsdp/shards.ts";
import { METADATA_FILE } from "./files.ts";

export type Encoding = "pt" | "safetensors" | "json" | "raw";

const ENCODINGS = new Map<PyValue | undefined, Encoding>([
  ["TorchSerialization", "pt"],
  ["SafetensorsSerialization", "safetensors"],
  ["JsonSerialization", "json"],
  ["RawSerialization", "raw"],
]);

export interface ItemFile {
  readonly rank: number;
  readonly name: string;
  readonly encoding: Encoding;
}

/** How the ranks of one mesh hold a tensor. */
interface Sharding {
  readonly ranks: Shape;
  readonly shape: Shape;
  readonly mesh: Shape;
  /** The rank at each place of the mesh. */
  readonly members: Shape;
  readonly cuts: readonly MeshCut[];
}

export interface TensorRecord {
  readonly path: Path;
  readonly shardings: readonly Sharding[];
}

export interface Item {
  readonly files: readonly ItemFile[];
  /** By dotted name. Absent for an item that the metadata does not list. */
  readonly tensors?: ReadonlyMap<string, TensorRecord>;
}

export interface Metadata {
  readonly ranks: number;
  readonly items: ReadonlyMap<string, Item>;
}

const malformed = (what: string): RestitchError => new RestitchError("damaged", `it does not give ${what}`);

/** Nothing, if the folder's file of that name is some other program's. */
export async function readMetadata(folder: Place): Promise<Metadata | undefined> {
  const bytes = await folder.child(METADATA_FILE).open();
  if (bytes.size > MAX_PICKLE_BYTES) throw overLimit(`it is over ${MAX_PICKLE_BYTES} bytes`, bytes.name);
  return errorsAbout({ file: bytes.name }, async () => parseMetadata(unpickle(await readAll(bytes))));
}

function parseMetadata(root: PyValue): Metadata | undefined {
  const [ranks, version] = [numberOf(lookup(root, "world_size")), lookup(root, "version")];
  if (ranks === undefined || version === undefined) return undefined;
  if (!isShape([ranks]) || ranks < 1 || ranks > MAX_RANKS) throw malformed("a possible number of ranks");
  // Pickled DTensors describe themselves, so another version still serves for its number of ranks.
  const listed = version === "2.0" ? dictAt(root, "metadata") : new Map();
  return { ranks, items: new Map(Array.from(listed, ([name, item]) => [String(name), parseItem(String(name), item)])) };
}

function dictAt(value: PyValue, key: string): PyDict {
  const found = entriesOf(lookup(value, key));
  if (!found) throw malformed(key);
  return found;
}

function countsAt(value: PyValue | undefined, ...keys: string[]): Shape {
  const found: unknown = itemsOf(lookup(value, ...keys));
  if (!isShape(found)) throw malformed(keys.join("."));
  return found;
}

function parseItem(item: string, value: PyValue): Item {
  const files = Array.from(dictAt(value, "rank_to_layout_info"), ([rank, layout]): ItemFile => {
    if (typeof rank !== "number" || !isShape([rank]) || rank >= MAX_RANKS) throw malformed(`the ranks of ${item}`);
    if (layout === null) return { rank, name: `${item}_${rank}.pt`, encoding: "pt" };
    const [name, type] = [lookup(layout, "file_path"), lookup(layout, "serialization_format", "type")];
    if (typeof name !== "string" || typeof type !== "string") throw malformed(`the files of ${item}`);
    const encoding = ENCODINGS.get(type);
    if (!encoding) throw new RestitchError("unsupported", `${item} is stored by ${type}, which is not known`);
    return { rank, name, encoding };
  });
  const records = Array.from(dictAt(value, "nested_path_to_metadata"), ([key, groups]) => {
    const path = parsePath(key);
    const shardings = errorsAbout({ tensor: nameOf([item, ...path]) }, () =>
      (itemsOf(groups) ?? []).map(parseSharding),
    );
    return [nameOf(path), { path, shardings }] as const;
  });
  return { files: files.sort((a, b) => a.rank - b.rank), tensors: new Map(records) };
}

function parsePath(key: PyValue): Path {
  const steps: unknown = attempt(() => JSON.parse(String(key)));
  const isStep = (step: unknown): boolean => typeof step === "string" || Number.isInteger(step);
  if (!Array.isArray(steps) || steps.length > MAX_STATE_DEPTH || !steps.every(isStep))
    throw malformed("a tensor's path");
  return steps.map(String);
}

function parseSharding(group: PyValue): Sharding {
  const [type, data] = ["type", "data"].map((key) => lookup(group, "sharding_metadata", key));
  if (type !== "DTensorShardingMetadata") throw new RestitchError("unsupported", "it is not cut as a DTensor is");
  const [ranks, shape] = [countsAt(group, "ranks"), countsAt(data, "global_shape")];
  const [mesh, members] = ["mesh_shape", "mesh_data"].map((key) => countsAt(data, "mesh_spec", key));
  const placements = itemsOf(lookup(data, "placements"));
  if (placements?.length !== mesh.length || members.length !== volume(mesh)) throw malformed("a possible mesh");
  const cuts = orderCuts(placements, mesh, (placement) => String(lookup(placement, "type")));
  return { ranks, shape, mesh, members, cuts };
}

export function isCut({ shardings }: TensorRecord): boolean {
  return shardings.some(({ cuts }) => cuts.length > 0);
}

/** The global tensor, from each rank's bare shard. */
export function joinByRecord({ shardings }: TensorRecord, shards: ReadonlyMap<number, Tensor>): Tensor {
  const [{ shape }] = shardings;
  const parts = shardings.flatMap(({ ranks, mesh, members, cuts, ...own }) => {
    if (!sameShape(own.shape, shape))
      throw new RestitchError("unsupported", `it is both ${formatShape(shape)} and ${formatShape(own.shape)}`);
    const places = new Map(members.map((rank, place) => [rank, place]));
    return ranks.flatMap((rank) => {
      const [place, tensor] = [places.get(rank), shards.get(rank)];
      if (place === undefined) return [];
      if (!tensor) throw new RestitchError("damaged", `the file of rank ${rank} lacks its shard`);
      return placeShard(tensor, rank, shape, { mesh, cuts, coordinate: unravel(mesh, place) });
    });
  });
  const [first] = shards.values();
  const filled = parts.filter(({ tensor }) => tensor.count > 0);
  return assemble(first.dtype, shape, filled);
}

/** Whether the folder's metadata says that this file holds a part of some tensor. */
export async function listsShardsIn(folder: Place, file: string): Promise<boolean> {
  const metadata = await readMetadata(folder).catch(() => undefined);
  return [...(metadata?.items.values() ?? [])].some(
    ({ files, tensors }) => files.some(({ name }) => name === file) && [...(tensors?.values() ?? [])].some(isCut),
  );
}
