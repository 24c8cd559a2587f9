// Work that rank 0 does for the group, so that the other ranks need not hold the whole job.
import { getOrInsert } from "../collections.ts";
import type { ProcessGroup } from "../comm/process-group.ts";

/** Runs `step` on rank 0. If it fails, it fails on every rank. */
export function onRoot<T>(group: ProcessGroup, name: string, step: () => T | Promise<T>): Promise<T | undefined> {
  return group.collectively(name, () => (group.rank === 0 ? step() : undefined));
}

/** Gives each rank its own share of what rank 0 decides from all ranks' values. */
export async function planOnRoot<T, Share>(
  group: ProcessGroup,
  name: string,
  value: T,
  plan: (values: T[]) => readonly Share[],
): Promise<Share> {
  const values = await group.gather(value);
  return group.scatter(await onRoot(group, name, () => plan(values as T[])));
}

/** `planOnRoot`, for shares that refer to something `common`, which is sent only once. */
export async function planWithCommon<T, Common, Share>(
  group: ProcessGroup,
  name: string,
  value: T,
  plan: (values: T[]) => { common: Common; shares: readonly Share[] },
): Promise<[Common, Share]> {
  let common: Common | undefined;
  const share = await planOnRoot(group, name, value, (values) => {
    const planned = plan(values);
    common = planned.common;
    return planned.shares;
  });
  return [await group.broadcast(common), share];
}

/** Gives every rank what rank 0 decides from all ranks' values. */
export async function agreeOnRoot<T, Result>(
  group: ProcessGroup,
  name: string,
  value: T,
  decide: (values: T[]) => Result | Promise<Result>,
): Promise<Result> {
  const values = await group.gather(value);
  return group.broadcast(await onRoot(group, name, () => decide(values as T[])));
}

/** Each key to which two ranks give different values, with the first two that do. */
export function disagreements(byRank: readonly Iterable<readonly [string, unknown]>[]): Map<string, string> {
  const first = new Map<string, { rank: number; value: unknown }>();
  const found = new Map<string, string>();
  for (const [rank, values] of byRank.entries()) {
    for (const [key, value] of values) {
      const known = getOrInsert(first, key, () => ({ rank, value }));
      if (known.value !== value && !found.has(key)) found.set(key, `ranks ${known.rank} and ${rank}`);
    }
  }
  return found;
}
