import { fromErrorRecord, withDetails } from "../errors.ts";
import type { ByteAddress } from "../storage/descriptors.ts";
import type { ByteSource } from "../tensor/source.ts";
import { CrcCheck, type Tally } from "./checksums.ts";
import type { LateBytes } from "./plan.ts";
import { CRC, type Outcome, READ, SPREAD_WITH_CRC, WIDTHS, WRITE } from "./program.ts";

/** Private memory up to this size is sent to a worker as a copy; more stays with the thread that owns it. */
const MAX_COPIED_BYTES = 2 ** 16;

/** Combining CRCs takes time from the thread that plans, so a tile of smaller parts is summed again. */
const MIN_COMBINED_BYTES = 2 ** 14;
const [MIN_DENSE_PARTS, MAX_DENSE_PART_BYTES] = [8, 2 ** 15];

/** The endpoint that stands for the batch's output. */
const OUTPUT = 0;

/** A few milliseconds of work: instructions that fill one contiguous range of an output file. */
export class Batch {
  readonly code: number[] = [];
  /** Endpoint `n` is `sources[n - 1]`. */
  readonly sources: ByteSource[] = [];
  readonly late: { segment: LateBytes; position: number }[] = [];
  /** By arena address: the columns of a product's right factor that its instructions so far leave there. */
  readonly factors = new Map<number, { bytes: ByteSource; column: number; columns: number }>();
  /** The range of the output file that the batch fills. */
  readonly start: number;
  length = 0;
  /** How many bytes it hands to probes, and how many it adds to checks. */
  probed = 0;
  checked = 0;
  /** Whether a source lies in memory that other threads cannot see. */
  pinned = false;
  readonly #endpoints = new Map<ByteSource, number>();
  readonly #sums: { result: number; tally: Tally; start: number; length: number; at: number }[] = [];
  readonly #measures: { from: number; to: number; take: (results: number[]) => void }[] = [];
  readonly #labels: { from: number; name: string | undefined }[] = [];
  #results = 0;
  #endOfLastSum = -1;

  constructor(start: number) {
    this.start = start;
  }

  /** Names the tensor that the next instructions serve, for errors. */
  label(name: string | undefined): void {
    if (this.#labels.at(-1)?.name !== name) this.#labels.push({ from: this.code.length, name });
  }

  read(bytes: ByteSource, position: number, length: number, at: number): void {
    let endpoint = this.#endpoints.get(bytes);
    if (endpoint === undefined) {
      endpoint = this.sources.push(bytes);
      this.#endpoints.set(bytes, endpoint);
      const { address } = bytes;
      if (address && isPrivate(address) && address.buffer.byteLength > MAX_COPIED_BYTES) this.pinned = true;
    }
    this.code.push(READ, endpoint, position, length, at);
  }

  write(position: number, length: number): void {
    this.code.push(WRITE, OUTPUT, position, length, 0);
  }

  /** Adds the arena's bytes at `at` to `tally`, in whose range they begin at `start`. */
  sum(tally: Tally, start: number, length: number, at: number): void {
    this.#endOfLastSum = this.code.push(CRC, at, length);
    this.#sums.push({ result: this.#results++, tally, start, length, at });
    if (tally instanceof CrcCheck) this.checked += length;
  }

  /** If the last instruction sums just these packed runs, has it also copy them to places `stride` apart. */
  spreadLastSum(target: number, source: number, run: number, rows: number, stride: number): boolean {
    const [code, last] = [this.code, this.#sums.at(-1)];
    if (code.length !== this.#endOfLastSum || last?.at !== source || last.length !== run * rows) return false;
    code.splice(-WIDTHS[CRC], WIDTHS[CRC], SPREAD_WITH_CRC, target, source, run, rows, stride);
    return true;
  }

  /**
   * `sum`, for a tile that the instructions from `from` on have built. If they only read and checked it, the checks' CRCs
   * make up the tile's, and its bytes need no second pass.
   */
  sumTile(from: number, tally: Tally, start: number, length: number, at: number): void {
    let [count, covered] = [0, 0];
    for (let next = from; next < this.code.length; next += WIDTHS[this.code[next]]) {
      if (this.code[next] === READ) continue;
      covered += this.code[next] === CRC ? this.code[next + 2] : Number.POSITIVE_INFINITY;
      count++;
    }
    if (covered !== length || (count > 1 && length < count * MIN_COMBINED_BYTES)) {
      this.sum(tally, start, length, at);
      return;
    }
    for (const part of this.#sums.slice(-count)) this.#sums.push({ ...part, tally, start: start + part.at - at });
  }

  /** Whether late bytes lie so thick in it that it is best finished in memory, and written with one call. */
  get isDense(): boolean {
    return this.late.length >= MIN_DENSE_PARTS && this.length <= this.late.length * MAX_DENSE_PART_BYTES;
  }

  /** Adds an instruction that gives `count` results. */
  measure(instruction: readonly number[], count: number, take: (results: number[]) => void): void {
    this.code.push(...instruction);
    this.#measures.push({ from: this.#results, to: this.#results + count, take });
    this.#results += count;
  }

  /** Takes in what running the batch gave. `onComplete` is told of each check whose last bytes were in it. */
  settle({ crcs, failure }: Outcome, onComplete: (check: CrcCheck) => void): void {
    if (failure) throw this.explain(fromErrorRecord(failure.error), failure.at);
    for (const { from, to, take } of this.#measures) take(crcs.slice(from, to));
    for (const { result, tally, start, length } of this.#sums) {
      tally.add(crcs[result], start, length);
      if (tally instanceof CrcCheck && tally.complete) onComplete(tally);
    }
  }

  /** Adds to `error` the tensor that instruction `at` served. */
  explain(error: unknown, at: number): unknown {
    return withDetails(error, { tensor: this.tensorAt(at) });
  }

  tensorAt(at: number): string | undefined {
    return this.#labels.findLast(({ from }) => from <= at)?.name;
  }
}

export function isPrivate(address: ByteAddress): address is Extract<ByteAddress, { buffer: unknown }> {
  return "buffer" in address && !(address.buffer instanceof SharedArrayBuffer);
}
