// The engine's positional I/O on addresses, usable on any thread.
import fs from "node:fs";
import { type Limiter, limiter, mapConcurrently, REQUESTS_IN_FLIGHT } from "../concurrency.ts";
import { errorsAbout, withDetails } from "../errors.ts";
import type { FileAddress, MemoryAddress } from "../tensor/source.ts";
import { cutShort } from "./bytes.ts";
import { timed } from "./file-calls.ts";
import { assertUnchanged } from "./file-stamp.ts";
import { MAX_CALL_BYTES, OpenFile } from "./open-file.ts";

export type ByteAddress = FileAddress | MemoryAddress;

/** Keeps at most `limit` files open, however many it is asked to use. */
export class Descriptors {
  readonly #limit: number;
  readonly #open = new Map<string, OpenFile>();
  /** Files that are lent are out of `#open`, so that nothing closes them under a read. */
  #lent = 0;
  readonly #inTurn: Limiter;
  /** The latest use of each file that is lent, for which the next waits. */
  readonly #uses = new Map<string, Promise<unknown>>();

  constructor(limit: number) {
    this.#limit = limit;
    this.#inTurn = limiter(Math.min(Math.ceil(limit / 2), REQUESTS_IN_FLIGHT));
  }

  /** Lends a source to `work`, for reads that overlap with those of other files. */
  lend(address: FileAddress, work: (file: OpenFile) => Promise<unknown>): Promise<unknown> {
    const { path } = address;
    const run = (): Promise<unknown> => this.#inTurn(() => this.#lend(address, work));
    const use = (this.#uses.get(path)?.then(run, run) ?? run()).finally(() => {
      if (this.#uses.get(path) === use) this.#uses.delete(path);
    });
    this.#uses.set(path, use);
    return use;
  }

  async #lend(address: FileAddress, work: (file: OpenFile) => Promise<unknown>): Promise<void> {
    let file = this.#open.get(address.path);
    const spare = file ? undefined : this.#makeRoom();
    this.#open.delete(address.path);
    this.#lent++;
    try {
      if (spare) await release(spare);
      if (!file) {
        file = await OpenFile.open(address);
        if (!spare) await file.assertUnchanged();
      }
      await work(file);
    } finally {
      if (file && this.#open.has(address.path)) await release(file);
      else if (file) this.#open.set(address.path, file);
      this.#lent--;
    }
  }

  read(address: ByteAddress, into: Uint8Array, at: number, length: number, position: number): void {
    if ("buffer" in address) {
      copy(into, at, address.buffer, address.byteOffset + position, length);
      return;
    }
    try {
      const descriptor = this.#descriptor(address, "r");
      for (let done = 0; done < length; ) {
        const part = Math.min(length - done, MAX_CALL_BYTES);
        const count = timed(() => fs.readSync(descriptor, into, at + done, part, position + done), part);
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
      const into = new Uint8Array(address.buffer, address.byteOffset + position, length);
      copy(into, 0, from.buffer, from.byteOffset + at, length);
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
  async close(): Promise<void> {
    const files = [...this.#open.values()];
    this.#open.clear();
    const failures: unknown[] = [];
    await mapConcurrently(files, (file) => release(file).catch((error) => failures.push(error)));
    if (failures.length > 0) throw failures[0];
  }

  /** `close`, for the one file that a few writes have opened. */
  closeNow(): void {
    for (const file of this.#open.values()) releaseNow(file);
    this.#open.clear();
  }

  #descriptor(address: FileAddress, mode: "r" | "r+"): number {
    const key = mode === "r" ? address.path : `\0${address.path}`;
    const open = this.#open.get(key);
    if (open) return open.descriptor;
    const spare = this.#makeRoom();
    if (spare) releaseNow(spare);
    const descriptor = timed(() => fs.openSync(address.path, mode));
    this.#open.set(key, new OpenFile(address, descriptor));
    // The check on closing covers every read. This one only spares a long job that is bound to fail.
    if (address.stamp && !spare) assertUnchanged(address.stamp, fs.fstatSync(descriptor));
    return descriptor;
  }

  /** Gives the file that must be closed before another is opened, if one must. */
  #makeRoom(): OpenFile | undefined {
    if (this.#open.size + this.#lent < this.#limit) return undefined;
    // Closing the oldest would miss every time when a job cycles through a few more files than fit.
    const key = [...this.#open.keys()][Math.floor(Math.random() * this.#open.size)];
    const file = this.#open.get(key);
    this.#open.delete(key);
    return file;
  }
}

/** Closes a file, and throws if it is a source that has changed. */
async function release(file: OpenFile): Promise<void> {
  if (file.address.stamp) await file.assertUnchanged().finally(() => file.close());
  else releaseNow(file);
}

function releaseNow({ address: { path, stamp }, descriptor }: OpenFile): void {
  errorsAbout({ file: path }, () => {
    try {
      if (stamp) assertUnchanged(stamp, fs.fstatSync(descriptor));
    } finally {
      fs.closeSync(descriptor);
    }
  });
}

/** `set` is four times slower on shared memory whose alignment differs from the other side's; `fill` is not. */
function copy(into: Uint8Array, at: number, from: ArrayBufferLike, start: number, length: number): void {
  const shared = from instanceof SharedArrayBuffer || into.buffer instanceof SharedArrayBuffer;
  if (shared && length > 256)
    Buffer.from(into.buffer, into.byteOffset + at, length).fill(Buffer.from(from, start, length));
  else into.set(new Uint8Array(from, start, length), at);
}

export function writeAt(address: ByteAddress, from: Uint8Array, position: number): void {
  const descriptors = new Descriptors(1);
  try {
    descriptors.write(address, from, 0, from.length, position);
  } finally {
    descriptors.closeNow();
  }
}
