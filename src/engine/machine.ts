import { mapConcurrently } from "../concurrency.ts";
import { mergeRanges } from "../storage/bytes.ts";
import { type ByteAddress, Descriptors } from "../storage/descriptors.ts";
import type { ByteRange } from "../tensor/source.ts";
import type { Batch } from "./batch.ts";
import type { ArenaLayout } from "./budget.ts";
import { createKernels } from "./kernels/index.ts";
import type { Kernels } from "./kernels/interface.ts";
import { type Outcome, type Program, READ, runProgram, WIDTHS } from "./program.ts";

/** Making an arena costs more than a small read does, so a few are kept between jobs. */
const spareArenas: Kernels[] = [];
const MAX_SPARE_ARENAS = 2;

/** An arena and its open files: what one thread needs to run a job's programs. */
export class Machine {
  readonly #layout: ArenaLayout;
  readonly #files: Descriptors;
  #kernels: Kernels | undefined;
  #staging = new Uint8Array(0);

  constructor(layout: ArenaLayout) {
    this.#layout = layout;
    this.#files = new Descriptors(layout.openFiles);
  }

  run(program: Program): Outcome {
    if (!this.#kernels) {
      const spare = spareArenas.findIndex(({ arena }) => arena.length === this.#layout.arenaBytes);
      this.#kernels = spare < 0 ? createKernels(this.#layout.arenaBytes) : spareArenas.splice(spare, 1)[0];
    }
    return runProgram(program, this.#kernels, this.#files);
  }

  /**
   * Runs a batch that has asynchronous sources, in stages: fetch up to `stagingBytes` of them at once, then run the
   * instructions that need no more than that.
   */
  async runAwaiting(batch: Batch, output: ByteAddress, stagingBytes: number): Promise<Outcome> {
    const code = Float64Array.from(batch.code);
    const crcs: number[] = [];
    let overflow: Outcome["overflow"];
    for (let from = 0, to = 0; from < code.length; from = to) {
      const reads: (ByteRange & { at: number })[] = [];
      let wanted = 0;
      for (; to < code.length; to += WIDTHS[code[to]]) {
        const bytes = code[to] === READ ? batch.sources[code[to + 1] - 1] : undefined;
        if (!bytes || bytes.address) continue;
        if (wanted > 0 && wanted + code[to + 3] > stagingBytes) break;
        wanted += code[to + 3];
        reads.push({ bytes, position: code[to + 2], length: code[to + 3], at: to });
      }
      const staging = await this.#fetch(batch, reads, stagingBytes, code);
      const endpoints = [output, ...batch.sources.map(({ address }) => address ?? staging)];
      const { crcs: more, overflow: found, failure } = this.run({ code: code.subarray(from, to), endpoints });
      if (failure) return { crcs, failure: { ...failure, at: from + failure.at } };
      if (found) overflow ??= { ...found, at: from + found.at };
      for (const crc of more) crcs.push(crc);
    }
    return { crcs, overflow };
  }

  /** Fetches `reads`, and points their instructions at the staged bytes. */
  async #fetch(
    batch: Batch,
    reads: (ByteRange & { at: number })[],
    limit: number,
    code: Float64Array,
  ): Promise<ByteAddress> {
    const lengthOf = (ranges: ByteRange[]): number => ranges.reduce((sum, { length }) => sum + length, 0);
    let spans = mergeRanges(reads, limit, (bytes) => bytes.cheapGap ?? 0);
    if (lengthOf(spans) > 2 * limit) spans = mergeRanges(reads, limit, () => 0);
    if (this.#staging.length < lengthOf(spans)) this.#staging = new Uint8Array(Math.max(lengthOf(spans), limit));
    let filled = 0;
    const fetchSpan = async ({ bytes, position, length, members }: (typeof spans)[number]): Promise<void> => {
      const start = filled;
      filled += length;
      for (const read of members) code[read.at + 2] = start + read.position - position;
      await bytes.read(this.#staging.subarray(start, start + length), position).catch((error) => {
        throw batch.explain(error, members[0].at);
      });
    };
    await mapConcurrently(spans, fetchSpan, reads.some(({ bytes }) => bytes.serial) ? 1 : undefined);
    return { buffer: this.#staging.buffer, byteOffset: 0 };
  }

  close(): void {
    if (this.#kernels && spareArenas.push(this.#kernels) > MAX_SPARE_ARENAS) spareArenas.shift();
    this.#kernels = undefined;
    this.#files.close();
  }
}
