// Plans the moves between two shardings. Pure: rank 0 runs it, and hands each rank its own part.
import { tiles } from "../../engine/tiles.ts";
import { type Box, formatBox, formatShape, intersect, volume } from "../../tensor/box.ts";
import { findCoverFault, groupReplicas } from "../../tensor/cover.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { overlaps } from "../../tensor/overlaps.ts";
import { symbolic } from "../../tensor/tensor.ts";
import { collect, type HeldBox, type Holding, Problems, type SpreadTensor } from "../holdings.ts";
import { Batches } from "./batches.ts";

export interface RankSides {
  readonly sources: readonly Holding[];
  readonly targets: readonly Holding[];
  /** Stored boxes that this rank could not read, each with why. They explain a gap. */
  readonly lost?: readonly (Box & { readonly name: string; readonly why: string })[];
}

interface Move extends Box {
  readonly name: string;
  /** The target's, so that a cast happens before the transfer. */
  readonly dtype: DType;
  readonly batch: number;
}

/** A region of this rank's source box `index`, and the ranks that get it. */
export interface Send extends Move {
  readonly index: number;
  readonly ranks: number[];
}

/** A contiguous region of this rank's target box `index`, and where each part of it comes from. */
export interface Fill extends Move {
  readonly index: number;
  readonly parts: (Box & { readonly from: HeldBox })[];
}

/** Between two ranks, sends and the parts they fill are listed in the same order. */
export interface RankPlan {
  batches: number;
  readonly sends: Send[];
  readonly fills: Fill[];
}

/** A box that one or more ranks hold alike. */
interface Replicated extends Box {
  readonly replicas: HeldBox[];
}

export function planMoves(ranks: readonly RankSides[], options: { memory: number; cast: boolean }): RankPlan[] {
  const problems = new Problems();
  const [sources, targets] = (["sources", "targets"] as const).map((side) =>
    collect(
      ranks.map((rank) => rank[side]),
      problems,
    ),
  );
  const planner = new Planner(ranks.length, options.memory);
  for (const [name, target] of targets) {
    const source = sources.get(name);
    if (!source) problems.add(name, "no rank's source has it", "not-found");
    if (!source || !problems.fits(name, source, target, options.cast)) continue;
    const fault = planner.add(name, source, target);
    if (!fault) continue;
    const region = `${formatBox(fault.region)} of shape ${formatShape(target.shape)}`;
    const lost = ranks.flatMap((rank) => rank.lost ?? []).find((it) => it.name === name && intersect(it, fault.region));
    if (fault.kind === "overlap") problems.add(name, `different source shards overlap in ${region}`);
    else if (lost) problems.add(name, `no rank can read ${region}: ${lost.why}`, "damaged");
    else problems.add(name, `no rank's source holds ${region}`);
  }
  problems.throwIfAny();
  return planner.finish();
}

class Planner {
  readonly #plans: RankPlan[];
  readonly #batches: Batches;
  /** Replicas take turns to send. */
  #turn = 0;

  constructor(ranks: number, memory: number) {
    this.#plans = Array.from({ length: ranks }, () => ({ batches: 0, sends: [], fills: [] }));
    this.#batches = new Batches(ranks, memory);
  }

  /** Plans one tensor, unless some wanted element has no source or has two. */
  add(name: string, source: SpreadTensor, target: SpreadTensor): ReturnType<typeof findCoverFault> {
    const limit = Math.floor(this.#batches.largestMove / itemSize(target.dtype));
    const bands = replicated(target).flatMap((box) =>
      cutIntoBands(box, limit).map(({ offset, size }) => ({
        offset,
        size,
        replicas: box.replicas,
        parts: [] as [Replicated, Box][],
      })),
    );
    const available = replicated(source);
    for (const [band, held, shared] of overlaps(bands, available)) band.parts.push([held, shared]);
    // A source with gaps will do, as long as it has none where it is wanted.
    const isComplete = !findCoverFault(source.shape, available);
    const byRank = new Map<Replicated, Map<number, HeldBox>>();
    const copyOn = (held: Replicated, rank: number): HeldBox | undefined => {
      if (held.replicas.length === 1) return held.replicas[0].rank === rank ? held.replicas[0] : undefined;
      if (!byRank.has(held)) byRank.set(held, new Map(held.replicas.map((box) => [box.rank, box])));
      return byRank.get(held)?.get(rank);
    };
    for (const band of bands) {
      const inside = (): Box[] => band.parts.map(([, part]) => shifted(part, band.offset, -1));
      const fault = isComplete ? undefined : findCoverFault(band.size, inside());
      if (fault) return { kind: fault.kind, region: shifted(fault.region, band.offset, 1) };
      this.#addBand(name, target.dtype, band, copyOn);
    }
    return undefined;
  }

  finish(): RankPlan[] {
    for (const plan of this.#plans) plan.batches = this.#batches.count;
    return this.#plans;
  }

  #addBand(
    name: string,
    dtype: DType,
    band: Replicated & { parts: [Replicated, Box][] },
    copyOn: (held: Replicated, rank: number) => HeldBox | undefined,
  ): void {
    const loads: [rank: number, bytes: number][] = [];
    const sends: [HeldBox, Box, number[]][] = [];
    const fills = band.replicas.map((): Fill["parts"] => []);
    for (const [held, { offset, size }] of band.parts) {
      const bytes = volume(size) * itemSize(dtype);
      const sender = held.replicas[this.#turn % held.replicas.length];
      const receivers: number[] = [];
      for (const [index, { rank }] of band.replicas.entries()) {
        const own = copyOn(held, rank);
        fills[index].push({ offset, size, from: own ?? sender });
        if (!own) receivers.push(rank);
      }
      if (receivers.length === 0) continue;
      this.#turn++;
      sends.push([sender, { offset, size }, receivers]);
      for (const rank of [sender.rank, ...receivers]) loads.push([rank, bytes]);
    }
    const batch = this.#batches.place(loads);
    for (const [{ rank, index }, { offset, size }, ranks] of sends) {
      this.#plans[rank].sends.push({ name, dtype, batch, offset, size, index, ranks });
    }
    const { offset, size } = band;
    for (const [at, { rank, index }] of band.replicas.entries()) {
      this.#plans[rank].fills.push({ name, dtype, batch, offset, size, index, parts: fills[at] });
    }
  }
}

function replicated({ shape, boxes }: SpreadTensor): Replicated[] {
  return groupReplicas(shape, boxes).map((replicas) => ({
    offset: replicas[0].offset,
    size: replicas[0].size,
    replicas,
  }));
}

/** Regions of at most `limit` elements, each contiguous in the box's memory, so that the engine can write it. */
export function cutIntoBands({ offset, size }: Box, limit: number): Box[] {
  if (volume(size) <= limit) return [{ offset, size }];
  return Array.from(tiles(symbolic("", "uint8", size), limit), (tile) => shifted(tile, offset, 1));
}

export function shifted({ offset, size }: Box, by: readonly number[], sign: 1 | -1): Box {
  return { offset: offset.map((at, axis) => at + sign * by[axis]), size };
}
