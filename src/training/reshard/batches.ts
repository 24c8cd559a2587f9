/** A batch's parts are objects, so a rank takes about this many at most, however small they are. */
const MAX_PARTS = 2 ** 13;

/**
 * Packs moves into batches so that no rank buffers more than its budget. A move is at most a quarter of the budget,
 * and a rank takes moves until it is half full; the last quarter is for what a communicator holds in passing.
 */
export class Batches {
  readonly largestMove: number;
  /** What each part of a move counts for, besides its bytes. */
  readonly partBytes: number;
  count = 0;
  readonly #full: number;
  /** Bytes by rank and batch. */
  readonly #loads: number[][];
  /** For each rank, the first batch that is not full. */
  readonly #firstOpen: number[];

  constructor(ranks: number, memory: number) {
    this.largestMove = memory / 4;
    this.#full = memory / 2;
    this.partBytes = Math.floor(this.#full / MAX_PARTS);
    this.#loads = Array.from({ length: ranks }, () => []);
    this.#firstOpen = new Array(ranks).fill(0);
  }

  /** The first batch with room on all the ranks of a move. */
  place(move: readonly (readonly [rank: number, bytes: number])[]): number {
    let batch = 0;
    for (const load of move) batch = Math.max(batch, this.#firstOpen[load[0]]);
    while (move.some((load) => this.#loads[load[0]][batch] > this.#full)) batch++;
    for (const { 0: rank, 1: bytes } of move) {
      const loads = this.#loads[rank];
      loads[batch] = (loads[batch] ?? 0) + bytes;
      while (loads[this.#firstOpen[rank]] > this.#full) this.#firstOpen[rank]++;
    }
    this.count = Math.max(this.count, batch + 1);
    return batch;
  }
}
