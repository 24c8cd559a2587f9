/** Bytes to send to another rank, or the place for the bytes that come from it. */
export interface Transfer {
  /** The other rank. It may be this one. */
  rank: number;
  /** What is sent, or what is filled. Leave it alone until the exchange settles. */
  bytes: Uint8Array;
}

/** One rank's part in an exchange. Between two ranks, the nth send fills the nth receive. */
export interface Exchange {
  /** What this rank sends. */
  send?: readonly Transfer[];
  /** What this rank receives. Each buffer has exactly the length that the other rank sends. */
  receive?: readonly Transfer[];
}

/** Options for a process group, and for every group made from it. */
export interface ProcessGroupOptions {
  /** How many milliseconds a rank waits for another before it gives up. The default is 30 minutes. */
  timeout?: number;
}

/**
 * The ranks of a job, as one of them sees them.
 *
 * Every rank makes the same calls in the same order, one at a time; only `exchange`, `abort` and `close` do not need
 * all ranks. Values are copied as by `structuredClone`, so class instances arrive as plain objects. A mismatch or a
 * timeout breaks the group: that call and all later ones throw a `RestitchError`, on every rank.
 */
export interface ProcessGroup extends AsyncDisposable {
  /** This rank's number, from 0 to `size - 1`. */
  readonly rank: number;
  /** The number of ranks. */
  readonly size: number;

  /** Waits until every rank has arrived. */
  barrier(): Promise<void>;

  /** Gives every rank the `value` of `root` (by default 0). The other ranks' values are ignored. */
  broadcast<T>(value: T | undefined, root?: number): Promise<T>;

  /** Gives `root` (by default 0) every rank's value, in rank order, and the others `undefined`. */
  gather<T>(value: T, root?: number): Promise<T[] | undefined>;

  /** Gives each rank its own element of the `values` of `root` (by default 0). */
  scatter<T>(values: readonly T[] | undefined, root?: number): Promise<T>;

  /** Gives every rank every rank's value, in rank order. */
  allGather<T>(value: T): Promise<T[]>;

  /** Fills `bytes` on every rank from the `bytes` of `root` (by default 0). The lengths must be equal. */
  broadcastBytes(bytes: Uint8Array, root?: number): Promise<void>;

  /** Runs any number of sends and receives at once. Only the ranks that take part need to call it. */
  exchange(exchange: Exchange): Promise<void>;

  /**
   * Runs `step` on each rank, waits for all, and returns this rank's result. If it throws anywhere, every rank throws
   * the same `RestitchError`, which gives `name` and the ranks that failed, and the group stays usable.
   */
  collectively<T>(name: string, step: () => T | Promise<T>): Promise<T>;

  /** Makes a group of the ranks that pass the same `color`, numbered by `order` and then by their rank here. */
  split(color: number | string, order?: number): Promise<ProcessGroup>;

  /** Makes a group of the same ranks that can be used at the same time as this one, as by a background save. */
  duplicate(): Promise<ProcessGroup>;

  /** Breaks the group, so that its ranks throw `error` rather than wait for this one. */
  abort(error: unknown): void;

  /**
   * Leaves the group. A rank that still needs this one gets an error. Closing the job's first group closes all that
   * were made from it and, under MPI, waits for the other ranks to do the same.
   */
  close(): Promise<void>;
}
