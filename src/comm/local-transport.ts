import type { Transport } from "./transport.ts";

/** One side of a bulk transfer, waiting for the other. */
interface Half {
  buffers: readonly Uint8Array[];
  done(): void;
}

/** Joins ranks that live in one process. Everything that passes between them is copied. */
export class LocalTransport implements Transport {
  readonly rank: number;
  readonly #all: readonly LocalTransport[];
  /** Transfers to this rank, by tag and sender. A group has at most one at a time between two ranks. */
  readonly #incoming = new Map<number, Map<number, { send?: Half; receive?: Half }>>();
  #deliver: ((message: Uint8Array) => void) | undefined;

  private constructor(rank: number, all: readonly LocalTransport[]) {
    this.rank = rank;
    this.#all = all;
  }

  static connect(size: number): LocalTransport[] {
    const all: LocalTransport[] = [];
    while (all.length < size) all.push(new LocalTransport(all.length, all));
    return all;
  }

  get size(): number {
    return this.#all.length;
  }

  listen(deliver: (message: Uint8Array) => void): void {
    this.#deliver = deliver;
  }

  async post(to: number, message: Uint8Array): Promise<void> {
    // Not a microtask: a loop of collectives must leave room for timers and I/O.
    setImmediate(() => this.#all[to].#deliver?.(message));
  }

  send(to: number, tag: number, buffers: readonly Uint8Array[]): Promise<void> {
    return new Promise((done) => this.#all[to].#meet(this.rank, tag, { send: { buffers, done } }));
  }

  receive(from: number, tag: number, buffers: readonly Uint8Array[]): Promise<void> {
    return new Promise((done) => this.#meet(from, tag, { receive: { buffers, done } }));
  }

  cancel(tag: number): void {
    this.#incoming.delete(tag);
  }

  markWaiting(): () => void {
    return () => {};
  }

  #meet(from: number, tag: number, half: { send?: Half; receive?: Half }): void {
    const waiting = this.#incoming.get(tag) ?? new Map<number, typeof half>();
    const { send, receive } = { ...waiting.get(from), ...half };
    if (!send || !receive) {
      this.#incoming.set(tag, waiting.set(from, half));
      return;
    }
    waiting.delete(from);
    if (waiting.size === 0) this.#incoming.delete(tag);
    for (const [index, buffer] of receive.buffers.entries()) buffer.set(send.buffers[index]);
    send.done();
    receive.done();
  }
}
