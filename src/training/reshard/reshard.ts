// Moves state from one sharding to another, between running ranks.

import { getOrInsert } from "../../collections.ts";
import { singleRank } from "../../comm/local.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { Resources } from "../../engine/budget.ts";
import { RestitchError } from "../../errors.ts";
import { locateSource } from "../../formats/locate-source.ts";
import { type AllowKind, assertAllowKinds } from "../../state/allow.ts";
import type { DType } from "../../tensor/dtype.ts";
import { assemble } from "../../tensor/primitives.ts";
import { withChecksums } from "../load/checksums.ts";
import { assertReadable, planFromFiles } from "../load/sources.ts";
import { openVisible } from "../load/visible.ts";
import { matchAll, outlineOf } from "../load/wanted.ts";
import { leavesOf, type State, type TensorLeaf } from "../state/leaves.ts";
import type { Communicator } from "./communicator.ts";
import { Move } from "./move.ts";
import { shifted } from "./plan.ts";

/** Options of {@link reshard}. Every rank passes the same. `memory` bounds each rank's transfer buffers. */
export interface ReshardOptions extends Resources {
  /** The ranks that take part. By default, this one alone. */
  group?: ProcessGroup;
  /** How bytes travel. The default is `point-to-point`. */
  communicator?: Communicator;
  /** Convert between floating dtypes, where a difference is otherwise an error. */
  cast?: boolean;
  /** With `overflow`, a cast may turn a value that is too large into infinity. */
  allow?: readonly AllowKind[];
}

/** One box of elements that a rank takes from one source shard. */
export interface ReadItem {
  /** The tensor's name. */
  readonly tensor: string;
  /** The target's dtype. */
  readonly dtype: DType;
  /** Where the box begins in the global tensor. */
  readonly offset: readonly number[];
  /** Its length on each axis. */
  readonly size: readonly number[];
  /** The rank that holds or reads it. */
  readonly sourceRank: number;
  /** Where it begins in the source shard. */
  readonly sourceOffset: readonly number[];
  /** The file that the source rank reads it from, unless it is in memory. */
  readonly file: string | undefined;
  /** The rank that takes it. */
  readonly targetRank: number;
  /** Where it begins in the target shard. */
  readonly targetOffset: readonly number[];
  /** The round in which it moves, from 0. */
  readonly batch: number;
}

/** One rank's part of a reshard that is checked, and has moved nothing yet. */
export interface ReshardPlan {
  /** What this rank takes. Gather them to see the whole job. */
  readonly items: readonly ReadItem[];
  /** How many rounds it takes. */
  readonly batches: number;
  /** Fills the target from the source as it is now. All ranks call it, as often as they like. */
  run(): Promise<void>;
}

/**
 * Fills the tensors of `target` from those of the same names in `source`, wherever on the ranks they are. A path as
 * the source is a checkpoint, of which each file may be visible on only some ranks; it stays on disk, and is read a
 * batch at a time. Plain values and `extraState` are left as they are.
 */
export async function reshard(source: State | string, target: State, options: ReshardOptions = {}): Promise<void> {
  await (await planReshard(source, target, options)).run();
}

/** Plans a {@link reshard}, to look at or to run many times. */
export async function planReshard(
  source: State | string,
  target: State,
  options: ReshardOptions = {},
): Promise<ReshardPlan> {
  assertAllowKinds(options.allow ?? []);
  const { group = singleRank() } = options;
  const { tensors: targets, finishers } = await group.collectively("reading the target", () => leavesOf(target));
  const move =
    typeof source === "string"
      ? await fromFiles(group, source, targets, options)
      : await fromMemory(group, source, targets, options);
  const items = [...move.plan.fills].flatMap((fill) =>
    fill.parts.map(
      (part): ReadItem => ({
        tensor: fill.name,
        dtype: fill.dtype,
        offset: part.offset,
        size: part.size,
        sourceRank: part.from.rank,
        sourceOffset: shifted(part, part.from.offset, -1).offset,
        file: part.from.file,
        targetRank: group.rank,
        targetOffset: shifted(part, move.targetOf(fill).offset, -1).offset,
        batch: fill.batch,
      }),
    ),
  );
  const run = async (): Promise<void> => {
    await (typeof source === "string" ? withChecksums(group, options, (reading) => move.run(reading)) : move.run());
    await group.collectively("handing over the state", async () => {
      for (const finish of finishers) await finish();
    });
  };
  return { items, batches: move.plan.batches, run };
}

async function fromMemory(
  group: ProcessGroup,
  source: State,
  targets: TensorLeaf[],
  options: ReshardOptions,
): Promise<Move> {
  const sources = await group.collectively("reading the source", () => {
    const { tensors } = leavesOf(source);
    assertApart(tensors, targets);
    return new Map(tensors.map((leaf) => [leaf.name, assemble(leaf.dtype, leaf.shape, leaf.parts)]));
  });
  return Move.agree(group, { sources, targets }, options);
}

async function fromFiles(
  group: ProcessGroup,
  path: string,
  targets: TensorLeaf[],
  options: ReshardOptions,
): Promise<Move> {
  const snapshot = await openVisible(
    group,
    await group.collectively("finding the checkpoint", () => locateSource(path)),
  );
  const { rank } = await outlineOf(group, snapshot);
  const { view, wanted } = await matchAll(group, snapshot, rank, { tensors: targets, values: [] }, options);
  const move = await planFromFiles(group, view, wanted, targets, { ...options, reporter: group.rank === rank });
  await group.collectively("checking the checkpoint", () => assertReadable(move.reads()));
  return move;
}

/** An early batch would overwrite what a later one reads. The same box in the same place is left as it is. */
function assertApart(sources: readonly TensorLeaf[], targets: readonly TensorLeaf[]): void {
  const byBuffer = new Map<ArrayBufferLike, { side: number; name: string; id: string; start: number; end: number }[]>();
  for (const [side, leaves] of [sources, targets].entries()) {
    for (const { name, dtype, parts } of leaves) {
      for (const { offset, size, memory } of parts) {
        const { buffer, byteOffset: start, byteLength } = memory;

        const id = [name, dtype, offset, size, start].join(" ");
        getOrInsert(byBuffer, buffer, () => []).push({ side, name, id, start, end: start + byteLength });
      }
    }
  }
  for (const ranges of byBuffer.values()) {
    const sourceIds = new Set(ranges.filter(({ side }) => side === 0).map(({ id }) => id));
    const changing = ranges.filter(({ side, id }) => side === 0 || !sourceIds.has(id));
    const ends = [0, 0];
    for (const { side, name, start, end } of changing.sort((a, b) => a.start - b.start)) {
      if (start < ends[1 - side])
        throw new RestitchError("invalid", "the source and the target share memory", { tensor: name });
      ends[side] = Math.max(ends[side], end);
    }
  }
}
