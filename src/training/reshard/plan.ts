// Plans the moves between two shardings. Pure: rank 0 runs it, and hands each rank its own part.
import { tiles } from "../../engine/tiles.ts";
import { type Box, formatBox, formatShape, intersect, volume } from "../../tensor/box.ts";
import { type CoverFault, findCoverFault, groupReplicas } from "../../tensor/cover.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { overlaps } from "../../tensor/overlaps.ts";
import { symbolic } from "../../tensor/tensor.ts";
import { collect, formatType, type HeldBox, type Holdings, Problems, type SpreadTensor } from "../holdings.ts";
import { Batches } from "./batches.ts";
import type { MovedTensor, Part, RankTables, Schedule } from "./moves.ts";

export interface RankSides {
  readonly sources: Holdings;
  readonly targets: Holdings;
  /** Stored boxes that this rank could not read, each with why in place of its file. They explain a gap. */
  readonly lost?: Holdings;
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
  /** Each is a rank, and the number of a route in its table. */
  readonly sends: [rank: number, route: number][];
  readonly fills: [rank: number, route: number][];
}

/** How a tensor moves. That is worked out once for tensors that are cut alike, as a model's layers are. */
interface Layout {
  readonly source: SpreadTensor;
  readonly target: SpreadTensor;
  readonly bands: Band[];
}

interface Planned {
  readonly common: Schedule;
  readonly shares: RankTables[];
}

export function planMoves(ranks: readonly RankSides[], options: { memory: number; cast: boolean }): Planned {
  const problems = new Problems();
  const [sources, targets] = (["sources", "targets"] as const).map((side) =>
    collect(
      ranks.map((rank) => rank[side]),
      problems,
    ),
  );
  const planner = new Planner(ranks.length, options.memory);
  let lost: Map<string, SpreadTensor> | undefined;
  for (const [name, target] of targets) {
    const source = sources.get(name);
    if (!source) problems.add(name, "no rank's source has it", "not-found");
    if (!source || !problems.fits(name, source, target, options.cast)) continue;
    const fault = planner.add(name, source, target);
    if (!fault) continue;
    const region = `${formatBox(fault.region)} of shape ${formatShape(target.shape)}`;
    lost ??= collect(
      ranks.flatMap((rank) => rank.lost ?? []),
      new Problems(),
    );
    const why = lost.get(name)?.boxes.find((box) => intersect(box, fault.region))?.file;
    if (fault.kind === "overlap") problems.add(name, `different source shards overlap in ${region}`);
    else if (why) problems.add(name, `no rank can read ${region}: ${why}`, "damaged");
    else problems.add(name, `no rank's source holds ${region}`);
  }
  problems.throwIfAny();
  return planner.finish();
}

class Planner {
  readonly #tables: RankTables[];
  readonly #tensors: MovedTensor[] = [];
  readonly #batches: Batches;
  /** The latest for each target dtype and shape. */
  readonly #layouts = new Map<string, Layout>();
  readonly #copiesByRank = new WeakMap<Replicated, Map<number, HeldBox>>();
  /** Replicas take turns to send. */
  #turn = 0;

  constructor(ranks: number, memory: number) {
    this.#tables = Array.from({ length: ranks }, () => ({
      sends: { routes: [], rows: [] },
      fills: { routes: [], rows: [] },
    }));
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
    const tensor = this.#tensors.push({ name, dtype: target.dtype }) - 1;
    for (const band of bands) this.#addBand(tensor, target.dtype, band);
    return undefined;
  }

  finish(): Planned {
    return { common: { tensors: this.#tensors, batches: this.#batches.count }, shares: this.#tables };
  }

  #addBand(tensor: number, dtype: DType, band: Band): void {
    const { loads, sends, fills } = band.route ?? this.#route(band, dtype);
    this.#turn += sends.length;
    const batch = this.#batches.place(loads);
    for (const { 0: rank, 1: route } of sends) this.#tables[rank].sends.rows.push(tensor, batch, route);
    for (const { 0: rank, 1: route } of fills) this.#tables[rank].fills.rows.push(tensor, batch, route);
  }

  #route(band: Band, dtype: DType): Route {
    const route: Route = { loads: [], sends: [], fills: [] };
    const { partBytes } = this.#batches;
    const parts = band.replicas.map((): Part[] => []);
    for (const [held, { offset, size }] of band.parts) {
      const bytes = volume(size) * itemSize(dtype);
      const sender = held.replicas[(this.#turn + route.sends.length) % held.replicas.length];
      const ranks: number[] = [];
      for (const [at, { rank }] of band.replicas.entries()) {
        const own = this.#copyOn(held, rank);
        parts[at].push({ offset, size, from: own ?? sender });
        if (!own) ranks.push(rank);
      }
      if (ranks.length === 0) continue;
      const { routes } = this.#tables[sender.rank].sends;
      route.sends.push([sender.rank, routes.push({ offset, size, index: sender.index, ranks }) - 1]);
      route.loads.push([sender.rank, bytes + partBytes]);
      for (const rank of ranks) route.loads.push([rank, bytes]);
    }
    for (const [at, { rank, index }] of band.replicas.entries()) {
      const { routes } = this.#tables[rank].fills;
      route.loads.push([rank, parts[at].length * partBytes]);
      route.fills.push([rank, routes.push({ offset: band.offset, size: band.size, index, parts: parts[at] }) - 1]);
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
