import { deserialize, serialize } from "node:v8";
import type { Channel } from "./channel.ts";
import { treeNode } from "./tree.ts";

/** A value on its way to one rank, or to all when `to` is left out. */
export interface Addressed {
  value: unknown;
  to?: number;
}

/** Ranks that only pass a value on never decode it. */
interface Packed {
  bytes: Uint8Array;
  to: number | undefined;
}

/**
 * The one collective that the others are made of: delivers every rank's values, and returns this rank's values in
 * the order of their senders. Values go up a tree to rank 0 and down again, whatever the operation. So each rank
 * talks to log(n) others, and ranks in different operations always meet and find out.
 */
export async function route<T>(channel: Channel, outgoing: readonly Addressed[]): Promise<T[]> {
  const { parent, children, depth } = channel.node;
  const own = outgoing.map(({ value, to }): Packed => ({ bytes: serialize(value), to }));
  // A wait that rests on other waits lasts longer, so that the first to time out is the one next to the silent rank.
  const height = Math.log2(channel.size);
  const timeoutFactor = (hops: number): number => 1 + hops / (4 * height);

  const arrived = await channel.round(async () => {
    const below = children.map(({ rank, end }) => channel.take<Packed[]>(rank, timeoutFactor(Math.log2(end - rank))));
    let packed = [own, ...(await Promise.all(below))].flat();
    if (parent !== undefined) {
      const upward = timeoutFactor(height + depth);
      [, packed] = await Promise.all([channel.post(parent, packed, upward), channel.take<Packed[]>(parent, upward)]);
    }
    await Promise.all(children.map(({ rank, end }) => channel.post(rank, addressedTo(packed, rank, end))));
    return addressedTo(packed, channel.rank, channel.rank + 1);
  });
  return arrived.map(({ bytes }) => deserialize(bytes));
}

function addressedTo(packed: readonly Packed[], start: number, end: number): Packed[] {
  return packed.filter(({ to }) => to === undefined || (to >= start && to < end));
}

/** Copies bulk data down a tree that starts at `root`. The ranks have already agreed on its length. */
export async function spread(channel: Channel, bytes: Uint8Array, root: number): Promise<void> {
  const { rank, size } = channel;
  const { parent, children } = treeNode((rank - root + size) % size, size);
  if (parent !== undefined) await channel.receive((parent + root) % size, [bytes]);
  // The largest subtree has the longest way to go.
  for (const child of children.reverse()) await channel.send((child.rank + root) % size, [bytes]);
}
