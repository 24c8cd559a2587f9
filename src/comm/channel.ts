import { type ErrorRecord, RestitchError } from "../errors.ts";
import {
  type Address,
  after,
  type CallMessage,
  type Endpoint,
  type Envelope,
  type Failure,
  type Listener,
  type Message,
} from "./endpoint.ts";
import { BrokenGroupError, failedOn, leftEarly, mismatch, recordOf, timedOut } from "./failure.ts";
import { type TreeNode, treeNode } from "./tree.ts";

/** The call in progress on a channel. */
interface Call {
  operation: string;
  ownFailure: ErrorRecord | undefined;
  /** Whether it is in a collective round, in which every rank takes part. */
  inRound: boolean;
  /** The ranks it has dealt with, who must hear of its failure. */
  peers: Set<number>;
  waiters: Map<number, (value: unknown) => void>;
  timers: Set<NodeJS.Timeout>;
  reject(error: unknown): void;
}

/**
 * One rank's connection to the others of a group. It runs one call at a time, and sees to it that the call ends:
 * messages carry their operation so that mismatches show, failures spread along the tree, and every wait has a limit.
 */
export class Channel implements Listener {
  readonly endpoint: Endpoint;
  readonly rank: number;
  readonly size: number;
  readonly node: TreeNode;
  readonly addressOf: (rank: number) => Address;
  timeout: number;
  readonly #self: Address;
  readonly #inbox = new Map<number, CallMessage[]>();
  readonly #left = new Set<number>();
  #rounds = 0;
  #call: Call | undefined;
  #failure: Failure | undefined;
  #closed = false;

  constructor(endpoint: Endpoint, rank: number, size: number, addressOf: (rank: number) => Address) {
    this.endpoint = endpoint;
    this.rank = rank;
    this.size = size;
    this.node = treeNode(rank, size);
    this.addressOf = addressOf;
    this.timeout = endpoint.timeout;
    this.#self = addressOf(rank);
    endpoint.attach(this.#self.port, this);
  }

  /** A channel between all processes. Each must make it at the same point, before any group is split. */
  static ofJob(endpoint: Endpoint): Channel {
    const port = endpoint.reserve();
    const { rank, size } = endpoint.transport;
    return new Channel(endpoint, rank, size, (other) => ({ rank: other, process: other, port }));
  }

  get broken(): boolean {
    return this.#failure !== undefined;
  }

  /** Runs one call. If `body` throws, the group breaks, since the other ranks would wait for this one. */
  async run<T>(operation: string, body: () => Promise<T>, ownFailure?: ErrorRecord): Promise<T> {
    if (this.#closed) throw new RestitchError("invalid", `${operation} was called on a closed process group`);
    if (this.#call) {
      const reason = `rank ${this.rank} called ${operation} while its ${this.#call.operation} was still running`;
      this.#fail({ code: "invalid", reason, hint: "Await each call, or give background work a duplicate() group" });
    }
    if (this.#failure) throw new BrokenGroupError(this.#failure.error);
    const timers = new Set<NodeJS.Timeout>();
    const stopWaiting = this.endpoint.transport.markWaiting();
    try {
      return await new Promise<T>((resolve, reject) => {
        this.#call = { operation, ownFailure, inRound: false, peers: new Set(), waiters: new Map(), timers, reject };
        body().then(resolve, (error) => this.#fail(failedOn(operation, [this.rank], recordOf(error))));
      });
    } finally {
      this.#call = undefined;
      for (const timer of timers) clearTimeout(timer);
      stopWaiting();
    }
  }

  /** Marks the part of a call in which every rank takes part. */
  async round<T>(body: () => Promise<T>): Promise<T> {
    const call = this.#running();
    call.inRound = true;
    for (const [rank, [message]] of this.#inbox) this.#failIfInOtherCall(rank, message);
    const result = await body();
    call.inRound = false;
    this.#rounds++;
    return result;
  }

  post(to: number, value: unknown, timeoutFactor?: number): Promise<void> {
    const { operation, ownFailure } = this.#running();
    const message: CallMessage = { kind: "call", operation, rounds: this.#rounds, value, ownFailure };
    return this.#wait(to, this.endpoint.post({ from: this.#self, to: this.addressOf(to), message }), timeoutFactor);
  }

  /** The value of the next message from a rank. `timeoutFactor` stretches the timeout. */
  take<T>(from: number, timeoutFactor?: number): Promise<T> {
    const { waiters } = this.#running();
    const arrival = this.#wait(from, new Promise((resolve) => waiters.set(from, resolve)), timeoutFactor);
    this.#serve(from);
    return arrival as Promise<T>;
  }

  send(to: number, buffers: readonly Uint8Array[]): Promise<void> {
    this.#refuseIfBroken();
    const { process, port } = this.addressOf(to);
    return this.#wait(to, this.endpoint.transport.send(process, port, buffers));
  }

  receive(from: number, buffers: readonly Uint8Array[]): Promise<void> {
    this.#refuseIfBroken();
    return this.#wait(from, this.endpoint.transport.receive(this.addressOf(from).process, this.#self.port, buffers));
  }

  deliver({ from: { rank }, message }: Envelope): void {
    if (message.kind === "failure") {
      this.#fail(message.error, message.rounds);
      return;
    }
    if (message.kind === "left") this.#left.add(rank);
    else {
      this.#inbox.set(rank, [...(this.#inbox.get(rank) ?? []), message]);
      if (this.#failure) this.#notify(rank, this.#failure);
      this.#failIfInOtherCall(rank, message);
    }
    this.#serve(rank);
  }

  abort(error: unknown): void {
    if (this.#closed) return;
    const record = recordOf(error);
    this.#fail(error instanceof BrokenGroupError ? record : failedOn("the job", [this.rank], record));
  }

  leave(): void {
    if (this.#closed) return;
    if (this.#call) this.#fail(leftEarly(this.rank, `the end of ${this.#call.operation}`));
    this.#closed = true;
    if (!this.#failure) this.#announce({ kind: "left" });
    this.endpoint.release(this.#self.port, this.#failure);
  }

  /** The body of a call that has already failed stops here. */
  #running(): Call {
    if (!this.#call) throw new Error("the call has ended");
    return this.#call;
  }

  #refuseIfBroken(): void {
    if (this.#failure) throw new BrokenGroupError(this.#failure.error);
  }

  #wait<T>(peer: number, promise: Promise<T>, timeoutFactor = 1): Promise<T> {
    const { operation, peers, timers } = this.#running();
    const timer = after(this.timeout * timeoutFactor, () =>
      this.#fail(timedOut(operation, this.timeout, this.rank, peer)),
    );
    peers.add(peer);
    timers.add(timer);
    return promise.finally(() => clearTimeout(timer));
  }

  /** Hands a rank's next message to the call, if that is waiting for one. */
  #serve(rank: number): void {
    const call = this.#call;
    const waiter = call?.waiters.get(rank);
    if (!call || !waiter) return;
    const [message, ...rest] = this.#inbox.get(rank) ?? [];
    if (!message) {
      if (this.#left.has(rank)) this.#fail(call.ownFailure ?? leftEarly(rank, call.operation));
    } else if (message.operation !== call.operation || message.rounds !== this.#rounds) {
      this.#failMismatch(call, rank, message);
    } else {
      if (rest.length > 0) this.#inbox.set(rank, rest);
      else this.#inbox.delete(rank);
      call.waiters.delete(rank);
      waiter(message.value);
    }
  }

  /** A rank that waits for this one in some other call will never join the round that this one is in. */
  #failIfInOtherCall(rank: number, message: CallMessage): void {
    const call = this.#call;
    if (call?.inRound && message.rounds <= this.#rounds && message.operation !== call.operation) {
      this.#failMismatch(call, rank, message);
    }
  }

  #failMismatch(call: Call, rank: number, message: CallMessage): void {
    this.#fail(
      call.ownFailure ?? message.ownFailure ?? mismatch([this.rank, call.operation], [rank, message.operation]),
    );
  }

  #fail(error: ErrorRecord, rounds = this.#rounds): void {
    if (error.code === "timeout") this.endpoint.sawTimeout = true;
    if (!this.#failure || rounds < this.#failure.rounds) {
      this.#failure = { kind: "failure", error: this.#failure?.error ?? error, rounds };
      this.#announce(this.#failure);
    }
    // A round that another rank has finished will finish here too, and all ranks must agree on how it went.
    if (!this.#call || (this.#call.inRound && this.#rounds < this.#failure.rounds)) return;
    this.endpoint.transport.cancel(this.#self.port);
    this.#call.reject(new BrokenGroupError(this.#failure.error));
  }

  /** Tells every rank that may be waiting for this one. Any other is told when it next sends here. */
  #announce(message: Message): void {
    const { parent, children } = this.node;
    const ranks = [parent, ...children.map(({ rank }) => rank), ...this.#inbox.keys(), ...(this.#call?.peers ?? [])];
    for (const rank of new Set(ranks)) if (rank !== undefined) this.#notify(rank, message);
  }

  #notify(rank: number, message: Message): void {
    this.endpoint.notify({ from: this.#self, to: this.addressOf(rank), message });
  }
}
