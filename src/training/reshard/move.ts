// Agrees on one rank's part of a reshard, and carries it out on the engine.
import { getOrInsert } from "../../collections.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { DEFAULT_MEMORY, threadCount } from "../../engine/budget.ts";
import type { Slot } from "../../engine/plan.ts";
import { type ReadOptions, readInto } from "../../engine/read.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import { type Box, rowMajorStrides, volume } from "../../tensor/box.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { assemble, slice } from "../../tensor/primitives.ts";
import { rootOf } from "../../tensor/source.ts";
import { cast, type Piece, piecesIn, Tensor } from "../../tensor/tensor.ts";
import { type Holding, holdingsOf, packHoldings } from "../holdings.ts";
import { planWithCommon } from "../root.ts";
import type { LocalPart, TensorLeaf } from "../state/leaves.ts";
import type { Read, RemoteAccess } from "../state/remote.ts";
import { tensorIn } from "../state/shard.ts";
import { type Communicator, type ReshardBatch, transferBy } from "./communicator.ts";
import { type Fill, type RankPlan, rankPlan, type Send } from "./moves.ts";
import { planMoves, type RankSides, shifted } from "./plan.ts";

export interface MoveOptions extends ReadOptions {
  cast?: boolean;
  communicator?: Communicator;
  /** For targets in another process. */
  fill?: RemoteAccess["fill"];
}

/** A plan for filling this rank's targets from the pieces that the ranks hold, in memory or on disk. */
export class Move {
  readonly plan: RankPlan;
  readonly #group: ProcessGroup;
  readonly #sources: ReadonlyMap<string, Tensor>;
  readonly #targets: ReadonlyMap<string, TensorLeaf>;
  readonly #options: MoveOptions;
  #buffer = new Uint8Array(0);
  /** Moves come tensor by tensor, so deferred pieces are made once for many. */
  #inHand: { name: string; pieces: readonly Piece[] } | undefined;

  /** Each source has the global shape, and the pieces that this rank can read. */
  static async agree(
    group: ProcessGroup,
    sides: { sources: ReadonlyMap<string, Tensor>; targets: readonly TensorLeaf[]; lost?: RankSides["lost"] },
    options: MoveOptions,
  ): Promise<Move> {
    const { sources, targets, lost } = sides;
    const own: RankSides = { sources: packHoldings(holdingsOfSources(sources)), targets: holdingsOf(targets), lost };
    const planned = await planWithCommon(group, "planning a reshard", own, (all) => {
      threadCount(options, 0);
      transferBy(options.communicator);
      return planMoves(all, { memory: options.memory ?? DEFAULT_MEMORY, cast: options.cast ?? false });
    });
    return new Move(group, rankPlan(...planned), sources, new Map(targets.map((leaf) => [leaf.name, leaf])), options);
  }

  private constructor(
    group: ProcessGroup,
    plan: RankPlan,
    sources: ReadonlyMap<string, Tensor>,
    targets: ReadonlyMap<string, TensorLeaf>,
    options: MoveOptions,
  ) {
    this.#group = group;
    this.plan = plan;
    this.#sources = sources;
    this.#targets = targets;
    this.#options = options;
  }

  /** The pieces of its own sources that this rank will read, in whole or in part. */
  reads(): Slot[] {
    const indexes = new Map<string, number[]>();
    const add = (name: string, index: number): number => getOrInsert(indexes, name, () => []).push(index);
    for (const { name, index } of this.plan.sends) add(name, index);
    for (const { name, parts } of this.plan.fills) {
      for (const { from } of parts) if (from.rank === this.#group.rank) add(name, from.index);
    }
    return Array.from(indexes, ([name, all]) => {
      const source = this.#sources.get(name) as Tensor;
      const pieces = piecesIn(source);
      const read = Array.from(new Set(all), (index) => pieces[index]);
      return { name, tensor: read.length === pieces.length ? source : new Tensor(source.dtype, source.shape, read) };
    });
  }

  /** The target box that a fill lies in. */
  targetOf({ name, index }: Fill): LocalPart {
    return (this.#targets.get(name) as TensorLeaf).parts[index];
  }

  async run(reading: ReadOptions = {}): Promise<void> {
    const options = { ...this.#options, ...reading };
    const group = this.#group;
    const transfer = transferBy(this.#options.communicator);
    const [sendsIn, fillsIn] = [this.plan.sends.byBatch(), this.plan.fills.byBatch()];
    for (let number = 0; number < this.plan.batches; number++) {
      const { reads, ...batch } = await group.collectively("reading sources", () =>
        this.#prepare(sendsIn(number), fillsIn(number), options),
      );
      await group.collectively("moving shards", async () => {
        await transfer(group, batch);
        await (options.fill ?? readInto)(reads, options);
      });
    }
    this.#buffer = new Uint8Array(0);
  }

  /** Packs what this rank sends, and says how the targets are put together once the rest has arrived. */
  async #prepare(sends: Send[], fills: Fill[], options: ReadOptions): Promise<ReshardBatch & { reads: Read[] }> {
    const isRemote = ({ from }: Fill["parts"][number]): boolean => from.rank !== this.#group.rank;
    let needed = sends.reduce((sum, send) => sum + bytesIn(send, send.dtype), 0);
    for (const { parts, dtype } of fills) for (const part of parts.filter(isRemote)) needed += bytesIn(part, dtype);
    if (this.#buffer.length < needed) this.#buffer = new Uint8Array(needed);
    let used = 0;
    const take = (length: number): Uint8Array => {
      used += length;
      return this.#buffer.subarray(used - length, used);
    };

    const packed = sends.map((send) => {
      const { name, index, dtype, ranks } = send;
      return { name, ranks, tensor: this.#source(name, index, send, dtype), into: take(bytesIn(send, dtype)) };
    });
    await readInto(packed, options);

    const receive: { rank: number; bytes: Uint8Array }[] = [];
    const reads = fills.map((fill): Read => {
      const { name, dtype } = fill;
      const placements = fill.parts.map((part) => {
        const { offset } = shifted(part, fill.offset, -1);
        if (!isRemote(part)) return { offset, tensor: this.#source(name, part.from.index, part, dtype) };
        const bytes = take(bytesIn(part, dtype));
        receive.push({ rank: part.from.rank, bytes });
        return { offset, tensor: tensorIn(bytes, dtype, part.size) };
      });
      return { name, tensor: assemble(dtype, fill.size, placements), into: memoryOf(fill, this.targetOf(fill)) };
    });
    return { send: packed.map(({ ranks, into }) => ({ ranks, bytes: into })), receive, reads };
  }

  #source(name: string, index: number, box: Box, dtype: DType): Tensor {
    const source = this.#sources.get(name) as Tensor;
    if (this.#inHand?.name !== name) this.#inHand = { name, pieces: piecesIn(source) };
    return cast(slice(new Tensor(source.dtype, source.shape, [this.#inHand.pieces[index]]), box), dtype);
  }
}

function bytesIn({ size }: Box, dtype: DType): number {
  return volume(size) * itemSize(dtype);
}

function memoryOf(fill: Fill, { offset, size, memory }: LocalPart): MemoryRange {
  const first = rowMajorStrides(size).reduce(
    (sum, stride, axis) => sum + stride * (fill.offset[axis] - offset[axis]),
    0,
  );
  const byteOffset = memory.byteOffset + first * itemSize(fill.dtype);
  return { buffer: memory.buffer, byteOffset, byteLength: bytesIn(fill, fill.dtype) };
}

function* holdingsOfSources(sources: ReadonlyMap<string, Tensor>): Generator<Holding> {
  for (const [name, source] of sources) {
    const boxes = piecesIn(source).map((it) => ({ offset: it.offset, size: it.size, file: fileOf(it) }));
    yield { name, dtype: source.dtype, shape: source.shape, boxes };
  }
}

function fileOf({ source }: Piece): string | undefined {
  const root = rootOf(source);
  return "bytes" in root && !(root.bytes.address && "buffer" in root.bytes.address) ? root.bytes.name : undefined;
}
