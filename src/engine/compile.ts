// Turns files into batches, lazily, so that memory does not grow with a file's size.
import { getOrInsert } from "../collections.ts";
import { memoryBytes } from "../storage/bytes.ts";
import { type Box, intersect, rowMajorStrides, volume } from "../tensor/box.ts";
import { itemSize } from "../tensor/dtype.ts";
import { rootOf, type StoredSource } from "../tensor/source.ts";
import type { Piece, Tensor } from "../tensor/tensor.ts";
import { Batch } from "./batch.ts";
import { type CrcCheck, Tally } from "./checksums.ts";
import { gather } from "./gather.ts";
import type { Axis, GatherContext } from "./gather-context.ts";
import type { Opened, Stretch } from "./job-sources.ts";
import { bytesAsTensor, isSlot, type LateBytes, type Segment, type Slot } from "./plan.ts";
import { type Tile, tiles } from "./tiles.ts";

/** A batch ends early once its program is this long, where the sink allows. */
export const MAX_CODE_LENGTH = 2 ** 13;

export interface CompileContext extends GatherContext {
  readonly opened: Opened;
}

/** What all of a job's stretches share. */
export type JobContext = Omit<CompileContext, "opened">;

/** Batches of about `usual` bytes, and but for the last never under `least`. */
export interface BatchSize {
  readonly usual: number;
  readonly least: number;
}

/** `tallies` receives one for each slot that wants a checksum. */
export async function* compileFile(
  stretches: AsyncIterable<Stretch<Segment>>,
  job: JobContext,
  size: BatchSize,
  tallies: WeakMap<Slot, Tally>,
): AsyncGenerator<Batch> {
  const compiler = new FileCompiler(size, tallies);
  for await (const { items, opened } of stretches) {
    const context = { ...job, opened };
    for (const segment of items) {
      if ("render" in segment) {
        compiler.addLate(segment);
        continue;
      }
      // `yield*` would wait a turn for each segment, even one that completes no batch.
      for (const batch of compiler.add(segment, context)) yield batch;
    }
  }
  yield compiler.endBatch();
}

class FileCompiler {
  readonly #size: BatchSize;
  readonly #tallies: WeakMap<Slot, Tally>;
  readonly #literals = new Map<Uint8Array, Tensor>();
  #batch = new Batch(0);
  /** How much of the arena waits to be written. Small tiles share one write. */
  #filled = 0;

  constructor(size: BatchSize, tallies: WeakMap<Slot, Tally>) {
    this.#size = size;
    this.#tallies = tallies;
  }

  addLate(segment: LateBytes): void {
    const batch = this.#batch;
    this.#flush();
    batch.late.push({ segment, position: batch.start + batch.length });
    batch.length += segment.length;
  }

  /** Gives the batches that it completes. */
  *add(segment: Slot | Uint8Array, context: CompileContext): Generator<Batch> {
    const { tileBytes, wideTileBytes } = context.layout;
    const slot = isSlot(segment) ? segment : undefined;
    const tensor = isSlot(segment)
      ? context.opened.storedOf(segment.tensor)
      : getOrInsert(this.#literals, segment, () => bytesAsTensor(memoryBytes(segment)));
    const tally = slot?.checksum ? new Tally(tensor.byteLength) : undefined;
    if (slot && tally) this.#tallies.set(slot, tally);
    const limit = tensor.pieces.some(isTransposed) ? Math.min(wideTileBytes, this.#size.usual * 4) : tileBytes;
    const elementBytes = itemSize(tensor.dtype);
    let done = 0;
    for (const tile of tiles(tensor, Math.ceil(limit / elementBytes))) {
      const length = volume(tile.size) * elementBytes;
      if (this.#filled + length > tileBytes) this.#flush();
      if (this.#endsBefore(tile, tileBytes)) yield this.endBatch();
      const batch = this.#batch;
      batch.label(slot?.name);
      const from = batch.code.length;
      compileTile(batch, context, tile, elementBytes, this.#filled);
      if (tally) batch.sumTile(from, tally, done, length, this.#filled);
      done += length;
      this.#filled += length;
      batch.length += length;
    }
  }

  endBatch(): Batch {
    const batch = this.#batch;
    this.#flush();
    this.#batch = new Batch(batch.start + batch.length);
    return batch;
  }

  #endsBefore(tile: Tile, tileBytes: number): boolean {
    const batch = this.#batch;
    const endsEarly =
      batch.code.length >= MAX_CODE_LENGTH ||
      (batch.isDense && batch.length >= tileBytes) ||
      startsStream(tile, batch, tileBytes);
    return batch.length >= this.#size.usual || (batch.length >= this.#size.least && endsEarly);
  }

  #flush(): void {
    const batch = this.#batch;
    if (this.#filled > 0) batch.write(batch.start + batch.length - this.#filled, this.#filled);
    this.#filled = 0;
  }
}

/** Whether `tile` turns to a long serial source. In a batch of its own, it need not wait for the source before it. */
function startsStream({ pieces }: Tile, batch: Batch, tileBytes: number): boolean {
  const { bytes } = rootOf(pieces[0].source) as StoredSource;
  return bytes.serial === true && bytes.size > tileBytes && batch.length > 0 && !batch.sources.includes(bytes);
}

export function compileTile(batch: Batch, context: GatherContext, tile: Tile, elementBytes: number, at: number): void {
  const strides = rowMajorStrides(tile.size);
  for (const piece of tile.pieces) {
    const { offset, size } = intersect(piece, tile) as Box;
    const axes: Axis[] = [];
    let start = piece.start;
    let place = 0;
    for (let axis = 0; axis < strides.length; axis++) {
      start += (offset[axis] - piece.offset[axis]) * piece.strides[axis];
      place += (offset[axis] - tile.offset[axis]) * strides[axis];
      axes.push({ length: size[axis], from: piece.strides[axis], to: strides[axis] });
    }
    gather(batch, context, piece.source, start, axes, at + place * elementBytes);
  }
}

export function isTransposed({ size, strides }: Piece): boolean {
  let previous = Number.POSITIVE_INFINITY;
  for (let axis = 0; axis < size.length; axis++) {
    if (size[axis] === 1) continue;
    if (strides[axis] > previous) return true;
    previous = strides[axis];
  }
  return false;
}

/** Reads what the job's own reads left of each checked range. Call it once every file is compiled. */
export function* compileChecks(
  checks: Iterable<CrcCheck>,
  { layout }: JobContext,
  batchBytes: number,
): Generator<Batch> {
  let batch = new Batch(0);
  let read = 0;
  for (const check of checks) {
    if (check.complete) continue;
    const ranges = check.claim(0, check.length);
    for (let index = 0; index < ranges.length; index += 2) {
      for (let start = ranges[index]; start < ranges[index + 1]; start += layout.tileBytes) {
        const length = Math.min(layout.tileBytes, ranges[index + 1] - start);
        batch.label(check.tensor);
        batch.read(check.source.bytes, check.source.position + start, length, 0);
        batch.sum(check, start, length, 0);
        read += length;
        if (read < batchBytes && batch.code.length < MAX_CODE_LENGTH) continue;
        yield batch;
        [batch, read] = [new Batch(0), 0];
      }
    }
  }
  if (read > 0) yield batch;
}
