// Synchronous positional I/O on addresses, usable on any thread.
import fs from "node:fs";
import { withDetails } from "../errors.ts";
import type { FileAddress, FileStamp, MemoryAddress } from "../tensor/source.ts";
import { cutShort } from "./bytes.ts";
import { assertUnchanged } from "./file-stamp.ts";

export type ByteAddress = FileAddress | MemoryAddress;

/** Node's lengths are 32-bit, and a longer read can return 0 with no error. */
const MAX_CALL_BYTES = 2 ** 30;

/** Keeps at most `limit` files open, however many it is asked to use. */
export class Descriptors {
  readonly #limit: number;
  readonly #open = new Map<string, { descriptor: number; stamp?: FileStamp }>();

  constructor(limit: number) {
    this.#limit = limit;
  }

  read(address: ByteAddress, into: Uint8Array, at: number, length: number, position: number): void {
    if ("buffer" in address) {
      copy(into, at, address.buffer, address.byteOffset + position, length);
      return;
    }
    try {
      const descriptor = this.#descriptor(address, "r");
      for (let done = 0; done < length; ) {
        const count = fs.readSync(
          descriptor,
          into,
          at + done,
          Math.min(length - done, MAX_CALL_BYTES),
          position + done,
        );
        if (count === 0) {
          const stats = fs.fstatSync(descriptor);
          if (address.stamp) assertUnchanged(address.stamp, stats);
          throw cutShort(address.path, position + length, stats.size);
        }
        done += count;
      }
    } catch (error) {
      throw withDetails(error, { file: address.path });
    }
  }

  write(address: ByteAddress, from: Uint8Array, at: number, length: number, position: number): void {
    if ("buffer" in address) {
      copy(
        new Uint8Array(address.buffer, address.byteOffset + position, length),
        0,
        from.buffer,
        from.byteOffset + at,
        length,
      );
      return;
    }
    try {
      const descriptor = this.#descriptor(address, "r+");
      for (let done = 0; done < length; ) {
        done += fs.writeSync(descriptor, from, at + done, Math.min(length - done, MAX_CALL_BYTES), position + done);
      }
    } catch (error) {
      throw withDetails(error, { file: address.path });
    }
  }

  /** Closes everything. It throws if a source has changed, or if a network file system reports a failed write. */
  close(): void {
    const failures: unknown[] = [];
    for (const key of [...this.#open.keys()]) {
      try {
        this.#closeOne(key);
      } catch (error) {
        failures.push(error);
      }
    }
    if (failures.length > 0) throw failures[0];
  }

  #descriptor({ path, stamp }: FileAddress, mode: "r" | "r+"): number {
    const key = mode === "r" ? path : `\0${path}`;
    const open = this.#open.get(key);
    if (open) return open.descriptor;
    // Closing the oldest would miss every time when a job cycles through a few more files than fit.
    if (this.#open.size >= this.#limit) this.#closeOne([...this.#open.keys()][Math.floor(Math.random() * this.#limit)]);
    const descriptor = fs.openSync(path, mode);
    this.#open.set(key, { descriptor, stamp });
    // The check on closing covers every read. This one only spares a long job that is bound to fail.
    if (stamp && this.#limit > 1) assertUnchanged(stamp, fs.fstatSync(descriptor));
    return descriptor;
  }

  #closeOne(key: string): void {
    const { descriptor, stamp } = this.#open.get(key) as { descriptor: number; stamp?: FileStamp };
    this.#open.delete(key);
    try {
      try {
        if (stamp) assertUnchanged(stamp, fs.fstatSync(descriptor));
      } finally {
        fs.closeSync(descriptor);
      }
    } catch (error) {
      throw withDetails(error, { file: key.replace("\0", "") });
    }
  }
}

/** `set` is four times slower on shared memory whose alignment differs from the other side's; `fill` is not. */
function copy(into: Uint8Array, at: number, from: ArrayBufferLike, start: number, length: number): void {
  const shared = from instanceof SharedArrayBuffer || into.buffer instanceof SharedArrayBuffer;
  if (shared && length > 256)
    Buffer.from(into.buffer, into.byteOffset + at, length).fill(Buffer.from(from, start, length));
  else into.set(new Uint8Array(from, start, length), at);
}

function once(use: (descriptors: Descriptors) => void): void {
  const descriptors = new Descriptors(1);
  try {
    use(descriptors);
  } finally {
    descriptors.close();
  }
}

export function readAt(address: ByteAddress, into: Uint8Array, position: number): void {
  once((descriptors) => descriptors.read(address, into, 0, into.length, position));
}

export function writeAt(address: ByteAddress, from: Uint8Array, position: number): void {
  once((descriptors) => descriptors.write(address, from, 0, from.length, position));
}
