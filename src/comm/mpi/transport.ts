import { setTimeout as sleep } from "node:timers/promises";
import type { Transport } from "../transport.ts";
import type { Mpi, Requests } from "./binding.ts";

/** Messages use this MPI tag, and bulk data the ones above it. */
const MESSAGE_TAG = 0;
/** A fragment of a message starts with its sender, its length and whether it is the last, as 32-bit integers. */
const HEADER_BYTES = 12;
const FRAGMENT_BYTES = 2 ** 20;
/** MPI counts in 32 bits. */
const BULK_BYTES = 2 ** 30;
/** Open MPI slows down badly with thousands of requests open to one rank. */
const BULK_BUFFERS = 256;

/** Milliseconds of polling without a pause after something moved. Bulk data only moves while both sides poll. */
const SPIN = { message: 2, bulk: 1000 };
/** Milliseconds between polls after that. An idle rank still has to pass on the news of a failure. */
const PAUSE = { awaited: 1, idle: 50, beforeFinalize: 100 };

interface Batch {
  requests: Requests;
  /** MPI holds raw pointers to these, so they must not be collected. */
  buffers: readonly Uint8Array[];
  tag: number;
  receiving: boolean;
  cancelled?: boolean;
  done(): void;
}

/** Posts non-blocking calls and polls them. A blocking call would hold this thread, or one that `fs` needs. */
export class MpiTransport implements Transport {
  readonly rank: number;
  readonly size: number;
  readonly #mpi: Mpi;
  readonly #batches = new Set<Batch>();
  readonly #fragment = Buffer.alloc(HEADER_BYTES + FRAGMENT_BYTES);
  readonly #partial = new Map<number, Uint8Array[]>();
  #nextFragment: Requests;
  #deliver: (message: Uint8Array) => void = () => {};
  #fail: (error: unknown) => void = () => {};
  #waiting = 0;
  #lastMoved = 0;
  #unschedule = (): void => {};
  #stopped = false;

  constructor(mpi: Mpi, rank: number, size: number) {
    this.#mpi = mpi;
    this.rank = rank;
    this.size = size;
    this.#nextFragment = mpi.receive(mpi.anySource, MESSAGE_TAG, [this.#fragment]);
  }

  listen(deliver: (message: Uint8Array) => void, fail: (error: unknown) => void): void {
    this.#deliver = deliver;
    this.#fail = fail;
    this.#schedule();
  }

  post(to: number, message: Uint8Array): Promise<void> {
    const fragments = cut(message, FRAGMENT_BYTES).map((part, index, { length }) => {
      const fragment = Buffer.concat([new Uint8Array(HEADER_BYTES), part]);
      fragment.writeInt32LE(this.rank, 0);
      fragment.writeInt32LE(part.length, 4);
      fragment.writeInt32LE(Number(index === length - 1), 8);
      return fragment;
    });
    return this.#start("send", to, MESSAGE_TAG, fragments);
  }

  send(to: number, tag: number, buffers: readonly Uint8Array[]): Promise<void> {
    return this.#transfer("send", to, tag + 1, buffers);
  }

  receive(from: number, tag: number, buffers: readonly Uint8Array[]): Promise<void> {
    return this.#transfer("receive", from, tag + 1, buffers);
  }

  cancel(tag: number): void {
    if (this.#stopped) return;
    for (const batch of this.#batches) {
      if (!batch.receiving || batch.tag !== tag + 1 || batch.cancelled) continue;
      batch.cancelled = true;
      this.#mpi.cancel(batch.requests);
    }
  }

  markWaiting(): () => void {
    this.#waiting++;
    this.#lastMoved = performance.now();
    this.#schedule();
    return () => this.#waiting--;
  }

  /** Stops polling and ends MPI. It blocks until every rank has called it, for at most `limit` milliseconds. */
  async finalize(limit: number): Promise<void> {
    this.#stopped = true;
    this.#unschedule();
    this.#mpi.cancel(this.#nextFragment);
    this.#mpi.test(this.#nextFragment);
    // MPICH over UCX's TCP can hang if one rank disconnects while another still polls, so let them all stop first.
    await sleep(PAUSE.beforeFinalize);
    this.#mpi.finalize(limit);
  }

  async #transfer(call: "send" | "receive", peer: number, tag: number, buffers: readonly Uint8Array[]): Promise<void> {
    for (let first = 0; first < buffers.length; first += BULK_BUFFERS) {
      await this.#start(call, peer, tag, buffers.slice(first, first + BULK_BUFFERS));
    }
  }

  #start(call: "send" | "receive", peer: number, tag: number, whole: readonly Uint8Array[]): Promise<void> {
    return new Promise((done) => {
      if (this.#stopped) throw new Error("MPI has stopped");
      const buffers = whole.flatMap((bytes) => cut(bytes, BULK_BYTES));
      if (buffers.length === 0) return done();
      const requests = this.#mpi[call](peer, tag, buffers);
      this.#batches.add({ requests, buffers, tag, receiving: call === "receive", done });
      this.#lastMoved = performance.now();
    });
  }

  #poll(): void {
    try {
      while (this.#mpi.test(this.#nextFragment)) this.#takeFragment();
      for (const batch of this.#batches) {
        if (!this.#mpi.test(batch.requests)) continue;
        this.#batches.delete(batch);
        this.#lastMoved = performance.now();
        if (!batch.cancelled) batch.done();
      }
    } catch (error) {
      this.#stopped = true;
      this.#fail(error);
    }
    this.#schedule();
  }

  #takeFragment(): void {
    const [sender, length, last] = [0, 4, 8].map((offset) => this.#fragment.readInt32LE(offset));
    const parts = this.#partial.get(sender) ?? [];
    parts.push(new Uint8Array(this.#fragment.subarray(HEADER_BYTES, HEADER_BYTES + length)));
    this.#nextFragment = this.#mpi.receive(this.#mpi.anySource, MESSAGE_TAG, [this.#fragment]);
    this.#lastMoved = performance.now();
    this.#partial.set(sender, parts);
    if (!last) return;
    this.#partial.delete(sender);
    this.#deliver(parts.length === 1 ? parts[0] : Buffer.concat(parts));
  }

  #schedule(): void {
    this.#unschedule();
    if (this.#stopped) return;
    const isAwaited = this.#waiting > 0;
    const spin = [...this.#batches].some(({ tag }) => tag !== MESSAGE_TAG) ? SPIN.bulk : SPIN.message;
    if (isAwaited && performance.now() - this.#lastMoved < spin) {
      const immediate = setImmediate(() => this.#poll());
      this.#unschedule = () => clearImmediate(immediate);
    } else {
      // A waiting call keeps the process alive through its own timeout.
      const timer = setTimeout(() => this.#poll(), isAwaited ? PAUSE.awaited : PAUSE.idle).unref();
      this.#unschedule = () => clearTimeout(timer);
    }
  }
}

/** Views of `bytes`, none empty. Taking a view also moves a small array off the heap, where it cannot move. */
function cut(bytes: Uint8Array, limit: number): Uint8Array[] {
  const count = Math.ceil(bytes.length / limit);
  return Array.from({ length: count }, (_, index) => bytes.subarray(index * limit, (index + 1) * limit));
}
