// CRC-32s of ranges that threads read or write in any order, a part at a time.

import { crc32 } from "node:zlib";
import { RestitchError } from "../errors.ts";
import type { StoredSource } from "../tensor/source.ts";
import { shiftCrc } from "./crc-combine.ts";

/** The CRC-32 of a range, put together from those of its parts. */
export class Tally {
  crc = 0;
  readonly length: number;
  #missing: number;

  constructor(length: number) {
    this.length = length;
    this.#missing = length;
  }

  get complete(): boolean {
    return this.#missing === 0;
  }

  /** How many bytes are in. */
  get covered(): number {
    return this.length - this.#missing;
  }

  add(crc: number, start: number, length: number): void {
    const after = this.length - start - length;
    this.crc = (this.crc ^ (after === 0 ? crc : shiftCrc(crc, after))) >>> 0;
    this.#missing -= length;
  }
}

const NOTHING_FREE: number[] = [];

/** The check of one stored CRC. Reads claim the bytes they pass, so that each byte counts once. */
export class CrcCheck extends Tally {
  readonly source: StoredSource;
  readonly tensor: string;
  /** How many bytes the job takes from the source. */
  used = 0;
  /** Set if that turned out to be too few for the rest to be read. */
  isWaived = false;
  /** Whether other ranks read the rest of the range, so that even short, scattered reads are worth claiming. */
  readonly shared: boolean;
  /** Starts and ends of the unclaimed ranges, in order, once there has been a claim. */
  #unclaimed: number[] | undefined;

  constructor(source: StoredSource, tensor: string, shared = false) {
    super(source.length);
    this.shared = shared;
    this.source = source;
    this.tensor = tensor;
  }

  /** Claims `[start, end)`, and returns the starts and ends of the parts that were still free. */
  claim(start: number, end: number): number[] {
    if (!this.#unclaimed && end - start === this.length) {
      this.#unclaimed = NOTHING_FREE;
      return [start, end];
    }
    this.#unclaimed ??= [0, this.length];
    const free = this.#unclaimed;
    let low = 0;
    for (let high = free.length / 2; low < high; ) {
      const middle = (low + high) >> 1;
      if (free[2 * middle + 1] <= start) low = middle + 1;
      else high = middle;
    }
    const first = 2 * low;
    let last = first;
    while (last < free.length && free[last] < end) last += 2;
    const claimed = free.slice(first, last);
    if (claimed.length === 0) return claimed;
    const [from, to] = [claimed[0], claimed[claimed.length - 1]];
    free.splice(first, last - first, ...(from < start ? [from, start] : []), ...(to > end ? [end, to] : []));
    claimed[0] = Math.max(from, start);
    claimed[claimed.length - 1] = Math.min(to, end);
    return claimed;
  }

  /** Whether some read has taken each byte upon itself. */
  get isClaimed(): boolean {
    return this.#unclaimed?.length === 0;
  }

  /** Whether nothing need wait for it any longer. */
  get isSettled(): boolean {
    return this.isWaived || (this.complete && !this.damage);
  }

  /** A hash of which bytes are claimed, equal on ranks that read the same ones. */
  get footprint(): number {
    return crc32(Float64Array.from(this.#unclaimed ?? []));
  }

  /** The mismatch, once every byte is in and if there is one. */
  get damage(): RestitchError | undefined {
    if (!this.complete || this.crc === this.source.crc) return undefined;
    const { bytes, position, length, crc } = this.source;
    const hex = (value = 0): string => value.toString(16).padStart(8, "0");
    const range = `bytes ${position} to ${position + length}`;
    return new RestitchError(
      "damaged",
      `${range} fail their checksum (CRC-32 ${hex(this.crc)}, recorded ${hex(crc)})`,
      {
        file: bytes.name,
        tensor: this.tensor,
        hint: "The data changed after it was saved; use another copy",
      },
    );
  }
}
