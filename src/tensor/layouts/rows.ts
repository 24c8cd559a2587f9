import { RestitchError } from "../../errors.ts";
import { assertHeapLeft, MAX_RANKS } from "../../limits.ts";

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
