import { deserialize, serialize } from "node:v8";
import { type ErrorRecord, RestitchError } from "../errors.ts";
import type { ProcessGroupOptions } from "./process-group.ts";
import type { Transport } from "./transport.ts";

const DEFAULT_TIMEOUT = 30 * 60_000;
/** How many milliseconds the end of a job waits for ranks that have already been given up on. */
export const GRACE_MS = 5000;

/** Where a rank of a group is found: its process in the job, and the port it has there for that group. */
export interface Address {
  rank: number;
  process: number;
  port: number;
}

/** A part of an operation. `rounds` counts the collectives that the sender had finished. */
export interface CallMessage {
  kind: "call";
  operation: string;
  rounds: number;
  value: unknown;
  /** The sender's own failure: the real cause, should the ranks turn out to be in different calls. */
  ownFailure?: ErrorRecord;
}

/** The group is broken. Its first `rounds` collectives had all ranks in them, and may still finish. */
export interface Failure {
  kind: "failure";
  error: ErrorRecord;
  rounds: number;
}

export type Message = CallMessage | Failure | { kind: "left" };

export interface Envelope {
  from: Address;
  to: Address;
  message: Message;
}

/** What is attached to a port. */
export interface Listener {
  deliver(envelope: Envelope): void;
  abort(error: unknown): void;
  leave(): void;
}

export function timeoutOf({ timeout = DEFAULT_TIMEOUT }: ProcessGroupOptions): number {
  if (!(timeout > 0)) throw new RestitchError("invalid", `the timeout must be above 0 milliseconds, not ${timeout}`);
  return timeout;
}

/** `setTimeout`, which on its own would fire at once for a delay of 25 days or more. */
export function after(milliseconds: number, action: () => void): NodeJS.Timeout {
  return setTimeout(action, Math.min(milliseconds, 2 ** 31 - 1));
}

/** One process's end of a transport. All its groups share it, each on a port of its own. */
export class Endpoint {
  readonly transport: Transport;
  readonly timeout: number;
  /** Whether some rank has been given up on. */
  sawTimeout = false;
  readonly #listeners = new Map<number, Listener>();
  /** Other ranks may start to use a new group before this one has attached it. */
  readonly #early = new Map<number, Envelope[]>();
  /** Why a closed group had broken, for the ranks that have yet to hear of it. */
  readonly #failures = new Map<number, Failure>();
  #ports = 0;

  constructor(transport: Transport, timeout: number) {
    this.transport = transport;
    this.timeout = timeout;
    transport.listen(
      (bytes) => this.#route(deserialize(bytes)),
      (error) => this.abortAll(error),
    );
  }

  reserve(): number {
    this.#early.set(this.#ports, []);
    return this.#ports++;
  }

  attach(port: number, listener: Listener): void {
    this.#listeners.set(port, listener);
    this.#flush(port);
  }

  release(port: number, failure?: Failure): void {
    if (failure) this.#failures.set(port, failure);
    this.#listeners.delete(port);
    this.#flush(port);
  }

  post(envelope: Envelope): Promise<void> {
    return this.transport.post(envelope.to.process, serialize(envelope));
  }

  /** Posts without waiting. If a notice is lost, its addressee still has the timeout. */
  notify(envelope: Envelope): void {
    this.post(envelope).catch(() => {});
  }

  abortAll(error: unknown): void {
    for (const listener of this.#listeners.values()) listener.abort(error);
  }

  leaveAll({ except }: { except?: Listener } = {}): void {
    for (const listener of this.#listeners.values()) if (listener !== except) listener.leave();
  }

  #flush(port: number): void {
    const early = this.#early.get(port) ?? [];
    this.#early.delete(port);
    for (const envelope of early) this.#route(envelope);
  }

  #route(envelope: Envelope): void {
    const { from, to, message } = envelope;
    const listener = this.#listeners.get(to.port);
    const early = this.#early.get(to.port);
    if (listener) listener.deliver(envelope);
    else if (early) early.push(envelope);
    else if (message.kind === "call") {
      this.notify({ from: to, to: from, message: this.#failures.get(to.port) ?? { kind: "left" } });
    }
  }
}
