import { getOrInsert } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import type { Channel } from "./channel.ts";
import type { Exchange } from "./process-group.ts";

/** What one rank sends to and receives from one other. */
interface Traffic<T> {
  send: T[];
  receive: T[];
}

export function checkRank(rank: number, size: number): number {
  if (Number.isInteger(rank) && rank >= 0 && rank < size) return rank;
  throw new RestitchError("invalid", `there is no rank ${rank} in a group of ${size}`);
}

export function checkBytes(bytes: Uint8Array): void {
  if (!(bytes instanceof Uint8Array)) {
    const hint = "View it with new Uint8Array(array.buffer, array.byteOffset, array.byteLength)";
    throw new RestitchError("invalid", "bulk data must be a Uint8Array", { hint });
  }
}

/** Each pair of ranks first compares lengths, so that a buffer is never overrun or left part filled. */
export async function runExchange(channel: Channel, exchange: Exchange): Promise<void> {
  const byPeer = new Map<number, Traffic<Uint8Array>>();
  for (const direction of ["send", "receive"] as const) {
    for (const { rank, bytes } of exchange[direction] ?? []) {
      checkRank(rank, channel.size);
      checkBytes(bytes);
      getOrInsert(byPeer, rank, () => ({ send: [], receive: [] }))[direction].push(bytes);
    }
  }
  await Promise.all([...byPeer].map(([peer, traffic]) => exchangeWith(channel, peer, traffic)));
}

async function exchangeWith(channel: Channel, peer: number, { send, receive }: Traffic<Uint8Array>): Promise<void> {
  const ours = { send: send.map(({ length }) => length), receive: receive.map(({ length }) => length) };
  const [, theirs] = await Promise.all([channel.post(peer, ours), channel.take<Traffic<number>>(peer)]);
  checkLengths(channel.rank, ours.send, peer, theirs.receive);
  checkLengths(peer, theirs.send, channel.rank, ours.receive);
  await Promise.all([channel.receive(peer, receive), channel.send(peer, send)]);
}

function checkLengths(sender: number, sent: number[], receiver: number, expected: number[]): void {
  const refuse = (what: string, wanted: number): never => {
    throw new RestitchError("invalid", `rank ${sender} sends ${what}, but rank ${receiver} expects ${wanted}`);
  };
  if (sent.length !== expected.length) refuse(`${sent.length} buffer${sent.length === 1 ? "" : "s"}`, expected.length);
  const index = sent.findIndex((length, i) => length !== expected[i]);
  if (index >= 0) refuse(`${sent[index]} bytes in buffer ${index}`, expected[index]);
}
