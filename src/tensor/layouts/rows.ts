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
export function rowShards(tensor: Tensor, ranks: number, name: string, origin: string): Placement[] {
  // Proved first, so that an error gives the region in the global tensor and not in a shard.
  assertCovered(tensor, name, origin);
  const { dtype, shape, count, pieces } = tensor;
  const lengths = count > 0 ? shardLengths(shape[0] ?? 0, ranks) : [];
  // A copy, since tied tensors are one object, and writers name each shard by its identity.
  const shards = lengths.length > 0 ? split(tensor, 0, lengths) : [new Tensor(dtype, shape, pieces)];
  const offsetOf = (rank: number): number[] => shape.map((_, axis) => (axis === 0 ? rank * shards[0].shape[0] : 0));
  return shards.map((shard, rank) => ({ tensor: shard, offset: offsetOf(rank) }));
}
