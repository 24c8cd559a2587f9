import type { MemoryRange } from "../../storage/bytes.ts";
import { writeAt } from "../../storage/descriptors.ts";

const ALIGNMENT = 64;
/** A view of bytes cannot be much longer on Node 20. */
const MAX_VIEW_BYTES = 2 ** 30;

/** Memory that worker threads can read, kept between saves because fresh pages cost several times a copy. */
export class BufferPool {
  #buffer = new SharedArrayBuffer(0);

  /** Overwrites the copies that the last call made. */
  copy(ranges: readonly MemoryRange[]): MemoryRange[] {
    const padded = ({ byteLength }: MemoryRange): number => Math.ceil(byteLength / ALIGNMENT) * ALIGNMENT;
    const total = ranges.reduce((sum, range) => sum + padded(range), 0);
    if (this.#buffer.byteLength < total) this.#buffer = new SharedArrayBuffer(total);
    let next = 0;
    return ranges.map((range) => {
      const { buffer, byteOffset, byteLength } = range;
      const copy = { buffer: this.#buffer, byteOffset: next, byteLength };
      next += padded(range);
      for (let at = 0; at < byteLength; at += MAX_VIEW_BYTES) {
        writeAt(copy, new Uint8Array(buffer, byteOffset + at, Math.min(MAX_VIEW_BYTES, byteLength - at)), at);
      }
      return copy;
    });
  }

  release(): void {
    this.#buffer = new SharedArrayBuffer(0);
  }
}
