import { RestitchError } from "../../errors.ts";
import { assertHeapLeft, MAX_RANKS } from "../../limits.ts";
import { listedChunks } from "../chunks.ts";
import { splitter } from "../compose.ts";
import { assertCovered } from "../cover.ts";
import { asCut, selectionOf } from "../deferred.ts";
import type { Placement } from "../primitives.ts";
import { copyOf, hasSurplus, Tensor } from "../tensor.ts";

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
  const { shape, count } = tensor;
  const lengths = count > 0 && shape.length > 0 ? shardLengths(shape[0], ranks) : [0];
  const [each, holders] = [lengths[0], lengths.length];
  // A whole one is copied, since tied tensors are one object, and writers name each shard by its identity.
  const whole = holders === 1 ? copyOf(tensor) : undefined;
  const shardOf = whole ? (): Tensor => whole : splitter(deferring(tensor), 0, lengths);
  return (rank) =>
    rank < holders
      ? { tensor: shardOf(rank), offset: shape.map((_, axis) => (axis === 0 ? rank * each : 0)) }
      : undefined;
}

/** For a tensor with no holes, and only for cutting: its parts are deferred too, and take no memory until they are written. */
function deferring(tensor: Tensor): Tensor {
  const chunks = hasSurplus(tensor) ? undefined : listedChunks(tensor);
  // A listed piece need not be the whole of its source.
  return chunks ? new Tensor(tensor.dtype, tensor.shape, asCut([selectionOf(chunks)])) : tensor;
}
