// A process group that borrows the collectives of a trainer, which lends them only while it waits for a call.
import { deserialize, serialize } from "node:v8";
import { RestitchError } from "../errors.ts";
import type { Addressed } from "./collective.ts";
import { Collectives } from "./collectives.ts";
import type { Exchange, ProcessGroup } from "./process-group.ts";

/** What the trainer does for the group. Every rank makes the same calls, and a failure on one is thrown on all. */
export interface TrainerLink {
  /** Delivers each message to its rank, or to all, and gives this rank's in the order of their senders. */
  route(operation: string, messages: readonly { to?: number; bytes: Uint8Array }[]): Promise<Uint8Array[]>;
  exchange(exchange: Required<Exchange>): Promise<void>;
}

/** Nothing can use it in the background, and every rank must call `exchange`, even with nothing to move. */
export class LockstepGroup extends Collectives implements ProcessGroup {
  readonly rank: number;
  readonly size: number;
  readonly #link: TrainerLink;

  constructor(rank: number, size: number, link: TrainerLink) {
    super();
    [this.rank, this.size, this.#link] = [rank, size, link];
  }

  protected async round<T>(operation: string, outgoing: () => Addressed[]): Promise<T[]> {
    if (this.size === 1) return outgoing().map(({ value }) => structuredClone(value) as T);
    const messages = outgoing().map(({ value, to }) => ({ to, bytes: serialize(value) }));
    return (await this.#link.route(operation, messages)).map((bytes) => deserialize(bytes));
  }

  async broadcastBytes(bytes: Uint8Array, root = 0): Promise<void> {
    bytes.set(await this.broadcast(bytes, root));
  }

  async exchange({ send = [], receive = [] }: Exchange): Promise<void> {
    await this.#link.exchange({ send, receive });
  }

  async split(): Promise<ProcessGroup> {
    throw new RestitchError("unsupported", "a trainer's process group cannot be split");
  }

  /** Calls never overlap, so one group serves them all. */
  async duplicate(): Promise<ProcessGroup> {
    return this;
  }

  /** The trainer tells the other ranks of a call that failed. */
  abort(): void {}

  async close(): Promise<void> {}

  async [Symbol.asyncDispose](): Promise<void> {}
}
