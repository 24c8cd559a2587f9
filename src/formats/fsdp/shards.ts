// Pickled DTensors and ShardedTensors: from each rank's record of its own part to the global tensor.

import {
  itemsOf,
  lookup,
  numberOf,
  objectOf,
  PyGlobal,
  PyObject,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { formatShape, isShape, type Shape, sameShape } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import { meshBox } from "../../tensor/layouts/mesh.ts";
import { assemble, type Placement } from "../../tensor/primitives.ts";
import { piecesIn, Tensor } from "../../tensor/tensor.ts";
import { mixedSaves } from "../mixed-steps.ts";
import { dtypeOf, unreadSubclass } from "../torch/tensors.ts";

/** A tensor as all ranks hold it together. Replicas stay, so that they can be compared. */
export interface Joined {
  readonly tensor: Tensor;
  /** Whether it was a DTensor or a ShardedTensor. Under FSDP, parameters are and buffers are not. */
  readonly isSharded: boolean;
  /** The ranks of one replica, in the order of their shards, unless the tensor is cut in more than one way. */
  readonly holders?: readonly number[];
}

interface Wrapper {
  readonly rank: number;
  readonly kind: string;
  readonly dtype: DType;
  readonly shape: Shape;
  /** An object with the wrapper's state, so that `lookup` finds attributes and slots alike. */
  readonly self: PyObject;
}

/** Classes have moved between modules from one version of torch to the next, so only their own names count. */
const className = (value: PyValue | undefined): string =>
  (value instanceof PyObject ? value.type : value instanceof PyGlobal ? value.path : "").split(".").at(-1) as string;

function counts(value: PyValue | undefined, what: string): Shape {
  const items: unknown = itemsOf(value);
  if (!isShape(items)) throw new RestitchError("unsupported", `its record does not give ${what} in a known way`);
  return items;
}

function wrapperOf(value: PyValue | undefined, rank: number): Wrapper | undefined {
  const [, type, args, state] = objectOf(value, "torch._tensor._rebuild_from_type_v2")?.args ?? [];
  const dtype = dtypeOf(lookup(args, 1));
  if (!dtype || !["DTensor", "ShardedTensor"].includes(className(type))) return undefined;
  const self = new PyObject("new", type, [], state);
  return { rank, kind: className(type), dtype, shape: counts(lookup(args, 2), "its shape"), self };
}

/** Whether it is one rank's part of a DTensor or a ShardedTensor. */
export function isShard(value: PyValue): boolean {
  return wrapperOf(value, 0) !== undefined;
}

/** How many ranks the job had at least, by the mesh that a DTensor's own was sliced from. */
export function leastWorldSize(shard: PyValue): number {
  const ranks: unknown = itemsOf(lookup(wrapperOf(shard, 0)?.self, "_spec", "mesh", "_flatten_rank_map"));
  return isShape(ranks) ? ranks.reduce((size, rank) => Math.max(size, rank + 1), 1) : 1;
}

/** Joins what the ranks hold under one key. It gives nothing if that is no kind of tensor. */
export function joinShards(ofRanks: readonly (PyValue | undefined)[]): Joined | undefined {
  const present = [...ofRanks.keys()].filter((rank) => ofRanks[rank] !== undefined);
  const first = wrapperOf(ofRanks[present[0]], present[0]) ?? ofRanks[present[0]];
  if (!(first instanceof Tensor) && !isWrapper(first)) return undefined;
  const all = present.map((rank) => wrapperOf(ofRanks[rank], rank) ?? ofRanks[rank]);
  const describe = (it: (typeof all)[number]): string =>
    it instanceof Tensor || isWrapper(it)
      ? `a ${isWrapper(it) ? it.kind : "tensor"} of ${it.dtype} ${formatShape(it.shape)}`
      : "no tensor";
  const odd = all.findIndex((it) => describe(it) !== describe(first));
  if (odd >= 0) {
    const reason = `rank ${present[0]} holds ${describe(first)}, and rank ${present[odd]} ${describe(all[odd])}`;
    throw mixedSaves(reason);
  }
  if (first instanceof Tensor) {
    const copies = (all as Tensor[]).flatMap((copy) => piecesIn(copy));
    return { tensor: new Tensor(first.dtype, first.shape, copies), isSharded: false };
  }

  const { parts, holders } = (first.kind === "DTensor" ? placeOnMesh : placeByOffsets)(all as Wrapper[]);
  const filled = parts.filter(({ tensor }) => tensor.count > 0);
  return { tensor: assemble(first.dtype, first.shape, filled), isSharded: true, holders };
}

function isWrapper(value: Wrapper | PyValue | undefined): value is Wrapper {
  return typeof value === "object" && value !== null && "self" in value;
}

/** Compares without reading, where each copy is a whole storage with a checksum. */
function differ(copies: readonly Tensor[]): boolean {
  const checksums = copies.flatMap((copy) => {
    const source = piecesIn(copy).at(0)?.source;
    return source?.kind === "stored" && source.length === copy.byteLength ? (source.crc ?? []) : [];
  });
  return new Set(checksums).size > 1;
}

interface Placed {
  readonly parts: Placement[];
  readonly holders?: number[];
}

function localTensor(value: PyValue | undefined, rank: number): Tensor {
  if (value instanceof Tensor) return value;
  throw unreadSubclass(value) ?? new RestitchError("unsupported", `the shard of rank ${rank} is not a plain tensor`);
}

/** A ShardedTensor's state begins with its local shards, its metadata and its process group. */
function placeByOffsets(wrappers: readonly Wrapper[]): Placed {
  const parts = wrappers.flatMap(({ self, rank }) =>
    (itemsOf(lookup(self.state, 0)) ?? []).map((shard) => ({
      tensor: localTensor(lookup(shard, "tensor"), rank),
      offset: counts(lookup(shard, "metadata", "shard_offsets"), "a shard's offset"),
    })),
  );
  const holders: number[] = [];
  for (const { self, rank } of wrappers) holders[numberOf(lookup(self.state, 2, "local_rank")) ?? rank] ??= rank;
  return { parts, holders: Object.values(holders) };
}

/**
 * A mesh's private fields differ in every version of torch, except for the rank's own coordinate. All ranks are at
 * hand, so their coordinates give the mesh's shape, and the shape of each shard then checks it.
 */
function placeOnMesh(wrappers: readonly Wrapper[]): Placed {
  const members = wrappers.flatMap((wrapper) => {
    const coordinate = lookup(wrapper.self, "_spec", "mesh", "_coordinate_on_dim");
    return coordinate === null ? [] : [{ ...wrapper, coordinate: counts(coordinate, "its place in the mesh") }];
  });
  const mesh = (members[0]?.coordinate ?? []).map((_, dimension) =>
    members.reduce((size, { coordinate }) => Math.max(size, coordinate[dimension] + 1), 0),
  );
  const cuts = cutsOf(lookup(wrappers[0].self, "_spec"), mesh);
  const holders: number[] = [];
  const byCoordinate = new Map<string, Tensor>();
  const parts = members.map(({ self, shape, rank, coordinate }) => {
    const tensor = localTensor(lookup(self, "_local_tensor"), rank);
    const { offset, shard } = placeShard(tensor, rank, shape, { mesh, cuts, coordinate });
    const replica = byCoordinate.get(String(coordinate)) ?? tensor;
    if (differ([replica, tensor])) {
      const reason = `rank ${rank} and a lower one hold different values for the same place in their meshes`;
      throw new RestitchError("unsupported", reason, {
        hint: "The files do not record a cut outside the mesh, such as expert parallelism",
      });
    }
    byCoordinate.set(String(coordinate), replica);
    holders[shard] ??= rank;
    return { tensor, offset };
  });
  return { parts, holders: cuts.length > 1 ? undefined : Object.values(holders) };
}

/** A dimension of a mesh that cuts a tensor, and the axis that it cuts. */
export interface MeshCut {
  readonly dimension: number;
  readonly axis: number;
  readonly isStrided: boolean;
}

/** Where a rank's shard lies in a tensor of `shape`, and its number among the shards. */
export function placeShard(
  tensor: Tensor,
  rank: number,
  shape: Shape,
  { mesh, cuts, coordinate }: { mesh: Shape; cuts: readonly MeshCut[]; coordinate: Shape },
): Placement & { shard: number } {
  const shard = cuts.reduce((index, { dimension }) => index * mesh[dimension] + coordinate[dimension], 0);
  const { offset, size } = meshBox(shape, {
    mesh: cuts.map(({ dimension }) => mesh[dimension]),
    placements: cuts.map(({ axis }) => ({ shard: axis })),
    rank: shard,
  });
  if (sameShape(tensor.shape, size) || (tensor.count === 0 && size.includes(0))) return { tensor, offset, shard };
  const reason = `rank ${rank} holds ${formatShape(tensor.shape)}, and its place in the mesh gives it ${formatShape(size)}`;
  throw mixedSaves(reason);
}

function cutsOf(spec: PyValue | undefined, mesh: Shape): MeshCut[] {
  const cuts = orderCuts(itemsOf(lookup(spec, "placements")) ?? [], mesh, className);
  if (cuts.some(({ isStrided }) => isStrided)) return cuts;
  const order = (itemsOf(lookup(spec, "shard_order")) ?? []).flatMap((entry) =>
    entry instanceof PyObject ? (itemsOf(entry.args[1]) ?? []) : [],
  );
  return cuts.sort((a, b) => order.indexOf(a.dimension) - order.indexOf(b.dimension));
}

/** The cuts that placements make, in the order in which they make them. */
export function orderCuts(
  placements: readonly PyValue[],
  mesh: Shape,
  kindOf: (placement: PyValue) => string,
): MeshCut[] {
  const cuts: MeshCut[] = [];
  for (const [dimension, placement] of [...placements.entries()].reverse()) {
    const kind = kindOf(placement);
    if (kind === "Replicate" || mesh[dimension] === 1) continue;
    const axis = numberOf(lookup(placement, "dim"));
    if (!/^(_?Strided)?Shard$/.test(kind) || axis === undefined)
      throw new RestitchError("unsupported", `its placement ${kind} cannot be joined by copying`);
    // Under tensor parallelism, FSDP cuts what later dimensions have already cut into `split_factor` parts.
    const factor = numberOf(lookup(placement, "split_factor")) ?? 1;
    let [position, parts] = [0, 1];
    for (; parts < factor && position < cuts.length; position++)
      if (cuts[position].axis === axis) parts *= mesh[cuts[position].dimension];
    if (parts !== factor) {
      const reason = `its shards are strided by ${factor}, which the mesh ${formatShape(mesh)} does not explain`;
      throw new RestitchError("unsupported", reason);
    }
    cuts.splice(position, 0, { dimension, axis, isStrided: factor > 1 });
  }
  return cuts;
}
