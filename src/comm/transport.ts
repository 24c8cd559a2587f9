/** All that a back end provides: ordered delivery between the processes of a job. The rest is built on it. */
export interface Transport {
  /** This process's number in the job. */
  readonly rank: number;
  readonly size: number;

  /** Sets the receiver of messages. Those from one process arrive in the order they were posted. */
  listen(deliver: (message: Uint8Array) => void, fail: (error: unknown) => void): void;

  /** Sends a message of any size, and takes ownership of it. */
  post(to: number, message: Uint8Array): Promise<void>;

  /** Sends bulk data to the next `receive` with this tag, whose buffers are known to have the same lengths. */
  send(to: number, tag: number, buffers: readonly Uint8Array[]): Promise<void>;

  receive(from: number, tag: number, buffers: readonly Uint8Array[]): Promise<void>;

  /** Withdraws the receives with this tag. Their promises may never settle. */
  cancel(tag: number): void;

  /** Says that a caller is waiting, until the returned function is called. A polling back end polls faster. */
  markWaiting(): () => void;
}
