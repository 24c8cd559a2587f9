// Plans a reshard of live tensors as strided views, which Python then sends itself. No tensor byte comes here.
import { DEFAULT_MEMORY, threadCount } from "../../engine/budget.ts";
import { RestitchError } from "../../errors.ts";
import { assertDistinctNames, entryAt, isTensorEntry, nameOf, type Path } from "../../state/entry.ts";
import { withRoles } from "../../state/roles.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import type { Box, Shape } from "../../tensor/box.ts";
import { groupReplicas } from "../../tensor/cover.ts";
import type { DType } from "../../tensor/dtype.ts";
import { assemble } from "../../tensor/primitives.ts";
import { rootOf, type Source } from "../../tensor/source.ts";
import { crop, type Piece, piecesIn, tensorOver } from "../../tensor/tensor.ts";
import { collect, type Holding, Problems, packHoldings } from "../../training/holdings.ts";
import type { LoadSettings } from "../../training/load/options.ts";
import { hasTransforms, transformed } from "../../training/load/transform.ts";
import { type RankPlan, rankPlan } from "../../training/reshard/moves.ts";
import { planMoves, shifted } from "../../training/reshard/plan.ts";
import { type ListedTensor, parseTensors } from "./manifest.ts";

/** Elements of the source part at `position`, or zeros if there is none, cast to each of `casts` in turn. */
interface View {
  readonly tensor: string;
  readonly position: number | null;
  readonly start: number;
  readonly strides: readonly number[];
  readonly size: Shape;
  readonly casts: DType[];
}

/** Between two ranks, the nth send is for the nth fill that names the sender. */
interface Batch {
  readonly sends: { view: View; ranks: number[] }[];
  /** A box of the target part at `position`, from another rank or from a view of this rank's own. */
  readonly fills: (Box & { position: number; rank: number; view?: View })[];
}

/** A rank's source boxes, after the rules. */
type Held = Map<string, Holding & { boxes: (Piece & { position: number | null })[] }>;

/** Where each replica of a source shard lies. */
type Replicas = Map<Source, { rank: number; position: number }[]>;

export async function planLiveReshard(request: {
  ranks: { sources: Uint8Array; targets: Uint8Array }[];
  options: LoadSettings;
}): Promise<Uint8Array[]> {
  const { ranks, options } = request;
  threadCount(options, 0);
  const replicas: Replicas = new Map();
  const stored = snapshotOf(
    ranks.map(({ sources }) => parseTensors(sources)),
    replicas,
  );
  const renamed = hasTransforms(options) ? await transformed(stored, { ...options, finetune: true }) : stored;
  const held = heldBy(ranks.length, renamed, replicas);
  const targets = ranks.map((rank) => parseTensors(rank.targets));
  const { common, shares } = planMoves(
    held.map((own, rank) => ({
      sources: packHoldings(own.values()),
      targets: packHoldings(targets[rank].map(holdingOf)),
    })),
    { memory: options.memory ?? DEFAULT_MEMORY, cast: options.cast ?? false },
  );
  return shares.map((share, rank) =>
    Buffer.from(JSON.stringify(batchesOf(rank, rankPlan(common, share), held[rank], targets[rank]))),
  );
}

function holdingOf([path, dtype, shape, parts]: ListedTensor): Holding {
  return { name: nameOf(path), dtype, shape, boxes: parts.map(([offset, size]) => ({ offset, size })) };
}

/** The global tensors, over a symbolic source for each shard. Tied weights share theirs. */
function snapshotOf(byRank: ListedTensor[][], replicas: Replicas): Snapshot {
  const problems = new Problems();
  const spread = collect(
    byRank.map((tensors) => packHoldings(tensors.map(holdingOf))),
    problems,
  );
  problems.throwIfAny();
  const listed = byRank.map((tensors) => new Map(tensors.map((tensor) => [nameOf(tensor[0]), tensor])));
  const sources = new Map<string, Source>();
  const entries = Array.from(spread, ([name, { dtype, shape, rank, boxes }]) => {
    const placements = groupReplicas(shape, boxes).map((copies) => {
      const { offset, size } = copies[0];
      const places = copies.map(({ rank, index }) => ({
        rank,
        position: (listed[rank].get(name) as ListedTensor)[3][index][2],
      }));
      const key = JSON.stringify(places);
      const source = sources.get(key) ?? { kind: "symbolic", dtype, shape: size, name };
      sources.set(key, source);
      replicas.set(source, places);
      return { offset, tensor: tensorOver(source, size) };
    });
    return entryAt(listed[rank].get(name)?.[0] as Path, assemble(dtype, shape, placements));
  });
  assertDistinctNames(entries);
  return { format: "memory", origin: "the source", entries: withRoles(entries), sideFiles: new Map() };
}

function heldBy(ranks: number, { entries }: Snapshot, replicas: Replicas): Held[] {
  const held = Array.from({ length: ranks }, (): Held => new Map());
  for (const { name, value } of entries.filter(isTensorEntry)) {
    const boxesOf = (rank: number) => {
      if (!held[rank].has(name)) held[rank].set(name, { name, dtype: value.dtype, shape: value.shape, boxes: [] });
      return held[rank].get(name)?.boxes ?? [];
    };
    boxesOf(0);
    for (const piece of piecesIn(value)) {
      const root = rootOf(piece.source);
      const isPadding = root.kind === "stored" && root.bytes.name === "zeros";
      const places = isPadding ? [{ rank: 0, position: null }] : replicas.get(root);
      if (!places) throw computed(name);
      for (const { rank, position } of places) boxesOf(rank).push({ ...piece, position });
    }
  }
  return held;
}

function computed(tensor: string): RestitchError {
  return new RestitchError("unsupported", "it would have to be computed, and a reshard only moves", { tensor });
}

function castsOf(source: Source, tensor: string): DType[] {
  if (source.kind !== "converted") return [];
  if (source.conversion !== "cast") throw computed(tensor);
  return [...castsOf(source.from, tensor), source.dtype];
}

function batchesOf(rank: number, plan: RankPlan, held: Held, targets: ListedTensor[]): Batch[] {
  const viewOf = (tensor: string, index: number, box: Box, dtype: DType): View => {
    const piece = held.get(tensor)?.boxes[index] as Piece & { position: number | null };
    const { start, strides, size, source } = crop(piece, box);
    return { tensor, position: piece.position, start, strides, size, casts: [...castsOf(source, tensor), dtype] };
  };
  const partsOf = new Map(targets.map(([path, , , parts]) => [nameOf(path), parts]));
  const batches = Array.from({ length: plan.batches }, (): Batch => ({ sends: [], fills: [] }));
  for (const send of plan.sends) {
    batches[send.batch].sends.push({ view: viewOf(send.name, send.index, send, send.dtype), ranks: send.ranks });
  }
  for (const { name, dtype, batch, index, parts } of plan.fills) {
    const [origin, , position] = (partsOf.get(name) as ListedTensor[3])[index];
    for (const part of parts) {
      const view = part.from.rank === rank ? viewOf(name, part.from.index, part, dtype) : undefined;
      batches[batch].fills.push({ ...shifted(part, origin, -1), position, rank: part.from.rank, view });
    }
  }
  return batches;
}
