// Plans the moves between two shardings. Pure: rank 0 runs it, and hands each rank its own part.
import { tiles } from "../../engine/tiles.ts";
import { type Box, formatBox, formatShape, intersect, volume } from "../../tensor/box.ts";
import { type CoverFault, findCoverFault, groupReplicas } from "../../tensor/cover.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { overlaps } from "../../tensor/overlaps.ts";
import { symbolic } from "../../tensor/tensor.ts";
import { collect, formatType, type HeldBox, type Holding, Problems, type SpreadTensor } from "../holdings.ts";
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

type Part = Box & { readonly from: HeldBox };

/** A contiguous region of this rank's target box `index`, and where each part of it comes from. */
export interface Fill extends Move {
  readonly index: number;
  readonly parts: readonly Part[];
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

/** A region that is filled in one batch, and the source boxes that its parts lie in. */
interface Band extends Replicated {
  readonly parts: [Replicated, Box][];
  /** Kept if no part has a choice of sender. */
  route?: Route;
}

interface Route {
  readonly loads: [rank: number, bytes: number][];
  readonly sends: (Part & { readonly ranks: number[] })[];
  /** For each of the band's replicas. */
  readonly fills: Part[][];
}

/** How a tensor moves. That is worked out once for tensors that are cut alike, as a model's layers are. */
interface Layout {
  readonly source: SpreadTensor;
  readonly target: SpreadTensor;
  readonly bands: Band[];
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
  /** The latest for each target dtype and shape. */
  readonly #layouts = new Map<string, Layout>();
  readonly #copiesByRank = new WeakMap<Replicated, Map<number, HeldBox>>();
  /** Replicas take turns to send. */
  #turn = 0;

  constructor(ranks: number, memory: number) {
    this.#plans = Array.from({ length: ranks }, () => ({ batches: 0, sends: [], fills: [] }));
    this.#batches = new Batches(ranks, memory);
  }

  /** Plans one tensor, unless some wanted element has no source or has two. */
  add(name: string, source: SpreadTensor, target: SpreadTensor): CoverFault | undefined {
    const kind = formatType(target);
    const known = this.#layouts.get(kind);
    const isKnown = known && sameBoxes(known.source, source) && sameBoxes(known.target, target);
    const bands = isKnown ? known.bands : bandsOf(source, target, this.#batches.largestMove);
    if (!Array.isArray(bands)) return bands;
    this.#layouts.set(kind, { source, target, bands });
    for (const band of bands) this.#addBand(name, target.dtype, band);
    return undefined;
  }

  finish(): RankPlan[] {
    for (const plan of this.#plans) plan.batches = this.#batches.count;
    return this.#plans;
  }

  #addBand(name: string, dtype: DType, band: Band): void {
    const { loads, sends, fills } = band.route ?? this.#route(band, dtype);
    this.#turn += sends.length;
    const batch = this.#batches.place(loads);
    for (const { from, offset, size, ranks } of sends) {
      this.#plans[from.rank].sends.push({ name, dtype, batch, offset, size, index: from.index, ranks });
    }
    const { offset, size, replicas } = band;
    for (let at = 0; at < replicas.length; at++) {
      const { rank, index } = replicas[at];
      this.#plans[rank].fills.push({ name, dtype, batch, offset, size, index, parts: fills[at] });
    }
  }

  #route(band: Band, dtype: DType): Route {
    const route: Route = { loads: [], sends: [], fills: band.replicas.map(() => []) };
    for (const [held, { offset, size }] of band.parts) {
      const bytes = volume(size) * itemSize(dtype);
      const sender = held.replicas[(this.#turn + route.sends.length) % held.replicas.length];
      const receivers: number[] = [];
      for (const [index, { rank }] of band.replicas.entries()) {
        const own = this.#copyOn(held, rank);
        route.fills[index].push({ offset, size, from: own ?? sender });
        if (!own) receivers.push(rank);
      }
      if (receivers.length === 0) continue;
      route.sends.push({ offset, size, from: sender, ranks: receivers });
      for (const rank of [sender.rank, ...receivers]) route.loads.push([rank, bytes]);
    }
    if (route.sends.length === 0 || band.parts.every(([held]) => held.replicas.length === 1)) band.route = route;
    return route;
  }

  #copyOn(held: Replicated, rank: number): HeldBox | undefined {
    if (held.replicas.length === 1) return held.replicas[0].rank === rank ? held.replicas[0] : undefined;
    if (!this.#copiesByRank.has(held)) this.#copiesByRank.set(held, new Map(held.replicas.map((it) => [it.rank, it])));
    return this.#copiesByRank.get(held)?.get(rank);
  }
}

function sameBoxes(a: SpreadTensor, b: SpreadTensor): boolean {
  return a.boxes.length === b.boxes.length && a.boxes.every((box, index) => box === b.boxes[index]);
}

function bandsOf(source: SpreadTensor, target: SpreadTensor, largestMove: number): Band[] | CoverFault {
  const limit = Math.floor(largestMove / itemSize(target.dtype));
  const bands: Band[] = [];
  for (const box of replicated(target)) {
    for (const { offset, size } of cutIntoBands(box, limit))
      bands.push({ offset, size, replicas: box.replicas, parts: [], route: undefined });
  }
  const available = replicated(source);
  for (const [band, held, shared] of overlaps(bands, available)) band.parts.push([held, shared]);
  // A source with gaps will do, as long as it has none where it is wanted.
  for (const band of findCoverFault(source.shape, available) ? bands : []) {
    const inside = band.parts.map(([, part]) => shifted(part, band.offset, -1));
    const fault = findCoverFault(band.size, inside);
    if (fault) return { kind: fault.kind, region: shifted(fault.region, band.offset, 1) };
  }
  return bands;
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
