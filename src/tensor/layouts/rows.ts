import { RestitchError } from "../../errors.ts";
import { assertHeapLeft, MAX_RANKS } from "../../limits.ts";
import { split } from "../compose.ts";
import { assertCovered } from "../cover.ts";
import type { Placement } from "../primitives.ts";
import { Tensor } from "../tensor.ts";

/** The least that the plan of one rank's file takes. */
const HEAP_PER_RANK = 1024;

/** The lengths of the shards of an axis, as FSDP and `torch.chunk` cut it. Ranks past the last have none. */
export function shardLengths(length: number, parts: number): number[] {
  const each = Math.ceil(length / parts);
  return Array.from({ length: length && Math.ceil(length / each) }, (_, part) => Math.min(each, length - part * each));
}

export function assertRankCount(ranks: number): void {
  if (!Number.isInteger(ranks) || ranks < 1 || ranks > MAX_RANKS)
    throw new RestitchError("invalid", `ranks must be a whole number from 1 to ${MAX_RANKS}, not ${ranks}`);
  assertHeapLeft(ranks * HEAP_PER_RANK);
}

/** Each rank's rows, as FSDP cuts them. What has no rows goes to rank 0. `name` and `origin` are for errors. */
export function rowShards(
  tensor: Tensor,
  ranks: number,
  name: string,
  origin: string,
): (rank: number) => Placement | undefined {
  // Proved first, so that an error gives the region in the global tensor and not in a shard.
  assertCovered(tensor, name, origin);
  const { dtype, shape, count, deferred } = tensor;
  const each = count > 0 ? Math.ceil((shape[0] ?? 0) / ranks) : 0;
  const place = (rank: number, shard: Tensor | undefined): Placement | undefined =>
    shard && { tensor: shard, offset: shape.map((_, axis) => (axis === 0 ? rank * each : 0)) };
  const isWhole = each === 0 || each === shape[0];
  if (isWhole || !deferred?.splitsInto(each)) {
    // A whole one is copied, since tied tensors are one object, and writers name each shard by its identity.
    const shards = isWhole
      ? [new Tensor(dtype, shape, deferred ?? tensor.listed)]
      : split(tensor, 0, shardLengths(shape[0], ranks));
    return (rank) => place(rank, shards[rank]);
  }
  return (rank) => {
    const rows = Math.min(each, shape[0] - rank * each);
    return rows > 0 ? place(rank, new Tensor(dtype, shape.with(0, rows), deferred.rows(rank * each, rows))) : undefined;
  };
}
