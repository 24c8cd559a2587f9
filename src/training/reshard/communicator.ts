import type { ProcessGroup, Transfer } from "../../comm/process-group.ts";
import { RestitchError } from "../../errors.ts";

/** One rank's part in a batch of a reshard. Between two ranks, the nth send fills the nth receive. */
export interface ReshardBatch {
  /** Bytes, each for one or more other ranks. */
  readonly send: readonly { readonly ranks: readonly number[]; readonly bytes: Uint8Array }[];
  /** Buffers to fill from other ranks. */
  readonly receive: readonly Transfer[];
}

/**
 * Moves a reshard's bytes between ranks. `point-to-point` involves only the ranks that need them, and `broadcast` sends
 * each buffer once, to the whole group. A function is called on every rank for every batch, even an empty one.
 */
export type Communicator =
  "point-to-point" | "broadcast" | ((group: ProcessGroup, batch: ReshardBatch) => Promise<void>);

function pointToPoint(group: ProcessGroup, { send, receive }: ReshardBatch): Promise<void> {
  return group.exchange({ send: send.flatMap(({ ranks, bytes }) => ranks.map((rank) => ({ rank, bytes }))), receive });
}

async function broadcast(group: ProcessGroup, { send, receive }: ReshardBatch): Promise<void> {
  const announced = await group.allGather(send.map(({ ranks, bytes }) => ({ ranks, length: bytes.length })));
  const passing = new Uint8Array(announced.flat().reduce((longest, { length }) => Math.max(longest, length), 0));
  for (const [root, messages] of announced.entries()) {
    const waiting = receive.filter(({ rank }) => rank === root).reverse();
    for (const [index, { ranks, length }] of messages.entries()) {
      const own = ranks.filter((rank) => rank === group.rank).map(() => (waiting.pop() as Transfer).bytes);
      const bytes = root === group.rank ? send[index].bytes : (own[0] ?? passing.subarray(0, length));
      await group.broadcastBytes(bytes, root);
      for (const other of own.slice(1)) other.set(bytes);
    }
  }
}

export function transferBy(communicator: Communicator = "point-to-point"): Exclude<Communicator, string> {
  if (typeof communicator === "function") return communicator;
  if (communicator === "point-to-point") return pointToPoint;
  if (communicator === "broadcast") return broadcast;
  throw new RestitchError(
    "invalid",
    `communicator is "point-to-point", "broadcast" or a function, not ${communicator}`,
  );
}
