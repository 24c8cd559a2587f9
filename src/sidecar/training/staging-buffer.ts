// Tensor bytes pass between a trainer and its sidecar through one file in memory.
import { limiter } from "../../concurrency.ts";
import { DEFAULT_MEMORY, threadCount } from "../../engine/budget.ts";
import { execute } from "../../engine/execute.ts";
import { planFiles, type Slot } from "../../engine/plan.ts";
import type { ReadOptions } from "../../engine/read.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import { readFileAt } from "../../storage/open-file.ts";
import { itemSize } from "../../tensor/dtype.ts";
import { slice } from "../../tensor/primitives.ts";
import type { ByteRange, ByteSource, FileAddress } from "../../tensor/source.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { cutIntoBands } from "../../training/reshard/plan.ts";
import type { Read } from "../../training/state/remote.ts";
import type { Call } from "../call.ts";

/** Ranges of the trainer's bytes, which lie end to end at the start of the buffer. */
type Ranges = [position: number, length: number][];

const NAME = "the trainer's memory";
const nothing = async (): Promise<void> => {};

export class StagingBuffer {
  readonly #address: FileAddress;
  readonly #call: Call;
  /** The reads of a job overlap, and take turns at the buffer. */
  readonly #inTurn = limiter(1);

  constructor(path: string, call: Call) {
    this.#address = { path };
    this.#call = call;
  }

  /**
   * All the trainer's bytes, fetched a few megabytes at a time, so that a blocking save needs no second copy of them.
   * Reads take turns, so only uploads gain from more than one lane, each with its buffers.
   */
  trainerBytes(isUploaded: boolean): ByteSource {
    const stage = <T>(spans: readonly Omit<ByteRange, "bytes">[], use: (address: FileAddress) => T): Promise<T> =>
      this.#inTurn(async () => {
        const ranges: Ranges = spans.map(({ position, length }) => [position, length]);
        await this.#call.ask("stage", ranges);
        return use(this.#address);
      });
    const read: ByteSource["read"] = async (into, position) =>
      stage([{ position, length: into.length }], (address) => readFileAt(address, into, 0));
    return { name: NAME, size: Number.MAX_SAFE_INTEGER, cheapGap: 256, serial: !isUploaded, read, stage };
  }

  readonly copy = async (parts: readonly MemoryRange[]): Promise<ByteRange[]> => {
    const ranges: Ranges = [];
    for (const { byteOffset, byteLength } of parts) append(ranges, byteOffset, byteLength);
    await this.#call.ask("stage", ranges);
    const address = this.#address;
    const size = ranges.reduce((sum, [, length]) => sum + length, 0);
    const bytes: ByteSource = { name: NAME, size, address, read: (into, at) => readFileAt(address, into, at) };
    let end = 0;
    return parts.map(({ byteLength: length }) => {
      end += length;
      return { bytes, position: end - length, length };
    });
  };

  /** Reads a window at a time into the buffer, from which the trainer takes it. */
  readonly fill = async (reads: readonly Read[], options: ReadOptions): Promise<void> => {
    const limit = (options.memory ?? DEFAULT_MEMORY) / 2;
    const total = reads.reduce((sum, { tensor }) => sum + tensor.byteLength, 0);
    const resources = { ...options, threads: threadCount(options, total) };
    const sink = { address: this.#address, finish: nothing, abort: nothing };
    let window = { segments: [] as Slot[], ranges: [] as Ranges, length: 0 };
    const flush = async (): Promise<void> => {
      await execute(
        planFiles([{ name: NAME, segments: window.segments }], options.origin),
        async () => sink,
        resources,
      );
      await this.#call.ask("take", window.ranges);
      window = { segments: [], ranges: [], length: 0 };
    };
    for (const { name, tensor: whole, into } of reads) {
      let position = into.byteOffset;
      for (const tensor of bandsOf(whole, limit)) {
        if (window.length + tensor.byteLength > limit) await flush();
        window.segments.push({ name, tensor });
        window.length += tensor.byteLength;
        append(window.ranges, position, tensor.byteLength);
        position += tensor.byteLength;
      }
    }
    if (window.length > 0) await flush();
  };
}

function bandsOf(tensor: Tensor, bytes: number): Tensor[] {
  if (tensor.byteLength <= bytes) return [tensor];
  const whole = { offset: tensor.shape.map(() => 0), size: tensor.shape };
  return cutIntoBands(whole, Math.floor(bytes / itemSize(tensor.dtype))).map((band) => slice(tensor, band));
}

function append(ranges: Ranges, position: number, length: number): void {
  const last = ranges.at(-1);
  if (last && last[0] + last[1] === position) last[1] += length;
  else if (length > 0) ranges.push([position, length]);
}
