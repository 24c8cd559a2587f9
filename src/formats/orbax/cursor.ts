import { RestitchError } from "../../errors.ts";

/** Reads through bytes that came from `file`, and never past their end. */
export class Cursor {
  readonly file: string;
  readonly #bytes: Buffer;
  #at = 0;

  constructor(bytes: Buffer, file: string) {
    this.#bytes = bytes;
    this.file = file;
  }

  damaged(reason: string): RestitchError {
    return new RestitchError("damaged", reason, { file: this.file });
  }

  #assertLeft(length: number): void {
    if (length > this.#bytes.length - this.#at) throw this.damaged("a record in it ends early");
  }

  take(length: number): Buffer {
    this.#assertLeft(length);
    this.#at += length;
    return this.#bytes.subarray(this.#at - length, this.#at);
  }

  byte(): number {
    this.#assertLeft(1);
    return this.#bytes[this.#at++];
  }

  /** LEB128, of up to 64 bits. */
  varint(): number {
    for (let sum = 0, unit = 1; unit < 2 ** 64; unit *= 128) {
      const byte = this.byte();
      sum += (byte & 127) * unit;
      if (byte < 128) return sum;
    }
    throw this.damaged("a number in it is too long");
  }

  /** `count` records of at least a byte each. */
  repeat<T>(count: number, read: (index: number) => T): T[] {
    this.#assertLeft(count);
    return Array.from({ length: count }, (_, index) => read(index));
  }

  varints(count: number): number[] {
    return this.repeat(count, () => this.varint());
  }
}
