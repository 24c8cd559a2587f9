// Lets rank 0 of a group read the other ranks' memory as if it were files, so that the engine streams it.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { type MemoryRange, memoryBytes } from "../../storage/bytes.ts";
import type { ByteSource } from "../../tensor/source.ts";

/** A request is the number of a range, a position in it and a length. This one ends the reading. */
const DONE = [-1, 0, 0];

export class RemoteMemory {
  readonly #group: ProcessGroup;
  readonly #ranges: MemoryRange[] = [];
  /** A group takes one call at a time, and the engine reads ahead. */
  #queue: Promise<unknown> = Promise.resolve();

  constructor(group: ProcessGroup) {
    this.#group = group;
  }

  /** All ranks share ranges of the same lengths, in the same order. Gives rank 0 each rank's. */
  share(range: MemoryRange): ByteSource[] {
    const index = this.#ranges.push(range) - 1;
    return Array.from({ length: this.#group.rank === 0 ? this.#group.size : 0 }, (_, rank): ByteSource => {
      if (rank === 0) return memoryBytes(range);
      const read = (into: Uint8Array, position: number): Promise<void> => this.#fetch(rank, index, position, into);
      return { name: `the memory of rank ${rank}`, size: range.byteLength, read };
    });
  }

  /** On the other ranks: answers reads until rank 0 calls `end`. */
  async serve(): Promise<void> {
    if (this.#group.rank === 0) return;
    const request = new Float64Array(DONE.length);
    for (;;) {
      await this.#group.exchange({ receive: [{ rank: 0, bytes: new Uint8Array(request.buffer) }] });
      const [index, position, length] = request;
      if (index < 0) return;
      const { buffer, byteOffset } = this.#ranges[index];
      await this.#group.exchange({ send: [{ rank: 0, bytes: new Uint8Array(buffer, byteOffset + position, length) }] });
    }
  }

  async end(): Promise<void> {
    if (this.#group.rank !== 0) return;
    await this.#queue;
    const bytes = encode(DONE);
    await this.#group.exchange({
      send: Array.from({ length: this.#group.size - 1 }, (_, at) => ({ rank: at + 1, bytes })),
    });
  }

  #fetch(rank: number, index: number, position: number, bytes: Uint8Array): Promise<void> {
    const fetched = this.#queue.then(async () => {
      await this.#group.exchange({ send: [{ rank, bytes: encode([index, position, bytes.length]) }] });
      await this.#group.exchange({ receive: [{ rank, bytes }] });
    });
    this.#queue = fetched.catch(() => {});
    return fetched;
  }
}

function encode(request: number[]): Uint8Array {
  return new Uint8Array(Float64Array.from(request).buffer);
}

/** Runs this rank's `work` while it serves its memory, to each group apart. Serving ends however the work does. */
export async function whileServing<T>(memories: readonly RemoteMemory[], work: () => Promise<T>): Promise<T> {
  const working = work();
  const ending = working.catch(() => {}).then(() => Promise.all(memories.map((memory) => memory.end())));
  const outcomes = await Promise.allSettled([working, ending, ...memories.map((memory) => memory.serve())]);
  for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  return working;
}
