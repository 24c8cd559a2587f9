import { type ByteAddress, Descriptors, writeAt } from "../storage/descriptors.ts";
import type { ByteSink, PartSink } from "../storage/storage.ts";
import type { Batch } from "./batch.ts";
import type { Slot } from "./plan.ts";

/** A batch, and the place its output goes. */
export interface Assignment {
  readonly batch: Batch;
  readonly output: ByteAddress;
  /** Reports that the batch ran. It resolves when the lane may reuse its part buffer. */
  done(): Promise<void>;
  /** Reports that it did not. */
  fail(error: unknown): void;
}

/**
 * Hands out one file's batches, and takes them back in order: that is when the checksums before a point are known,
 * and when a sink without seek can have its next part.
 */
export class FileWriter {
  readonly #sink: ByteSink;
  readonly #batches: AsyncIterator<Batch>;
  readonly #crcOf: (slot: Slot) => number;
  /** Each waits for the one before, so that after a failure none can pass for the end of the file. */
  #compiled: Promise<IteratorResult<Batch> | undefined> = Promise.resolve(undefined);
  #issued = 0;
  #retired: Promise<unknown> = Promise.resolve();
  readonly #uploads = new Set<Promise<void>>();
  /** Work that needs the checksums of the whole file. */
  readonly #atEnd: (() => void | Promise<void>)[] = [];
  #ended = false;

  constructor(sink: ByteSink, batches: AsyncIterator<Batch>, crcOf: (slot: Slot) => number) {
    this.#sink = sink;
    this.#batches = batches;
    this.#crcOf = crcOf;
  }

  /**
   * The next batch, if there is one. `partBuffer` lends memory, if the batch is built there. Without it, a sink that has
   * seek is written in place.
   */
  async take(partBuffer?: (length: number) => Uint8Array): Promise<Assignment | undefined> {
    this.#compiled = this.#compiled.then(() => this.#batches.next());
    const batch: Batch | undefined = (await this.#compiled)?.value;
    if (!batch) return undefined;
    const index = this.#issued++;
    const sink = this.#sink;
    let [ran, fail]: [() => void, (error: unknown) => void] = [() => {}, () => {}];
    const running = new Promise<void>((...settle) => {
      [ran, fail] = settle;
    });
    const turn = Promise.all([this.#retired, running]);

    if ("address" in sink && !(partBuffer && "path" in sink.address && batch.isDense)) {
      // Only the late bytes are kept, so that a slow batch does not hold on to every one after it.
      const { late } = batch;
      this.#follow(turn.then(() => this.#retireInPlace(late, sink.address)));
      return { batch, output: sink.address, done: async () => ran(), fail };
    }
    const part = partBuffer?.(batch.length) ?? new Uint8Array(batch.length);
    const output = { buffer: part.buffer, byteOffset: part.byteOffset - batch.start };
    const retired = turn.then(() => {
      if (!("address" in sink)) return { upload: this.#retirePart(batch, sink, index, part) };
      this.#retireInPlace(batch.late, sink.address, output);
      writeAt(sink.address, part, batch.start);
      return {};
    });
    this.#follow(retired);
    const done = async (): Promise<void> => {
      ran();
      await (await retired).upload;
    };
    return { batch, output, done, fail };
  }

  /** Waits for every batch, and completes the file. */
  async finish(): Promise<void> {
    await this.#retired;
    await Promise.all(this.#uploads);
    for (const work of this.#atEnd) await work();
    this.#ended = true;
    await this.#sink.finish();
  }

  async abort(): Promise<void> {
    if (!this.#ended) await this.#sink.abort();
  }

  #follow(retired: Promise<unknown>): void {
    this.#retired = retired;
    // Its failure is reported by the lane that met it, or by `finish`.
    retired.catch(() => {});
  }

  /** `written` is where the batch's bytes are now, if that is not yet the file. */
  #retireInPlace(late: Batch["late"], address: ByteAddress, written = address): void {
    const [now, later] = [late.filter((it) => !needsAll(it)), late.filter(needsAll)];
    this.#patch(now, written);
    if (later.length > 0) this.#atEnd.push(() => this.#patch(later, address));
  }

  #retirePart({ late, start }: Batch, sink: PartSink, index: number, part: Uint8Array): Promise<void> | undefined {
    const send = (bytes: Uint8Array): Promise<void> => {
      this.#patch(late, { buffer: bytes.buffer, byteOffset: bytes.byteOffset - start });
      return sink.write(index, bytes);
    };
    if (late.some(needsAll)) {
      const held = new Uint8Array(part);
      this.#atEnd.push(() => send(held));
      return undefined;
    }
    const upload = send(part).then(() => void this.#uploads.delete(upload));
    this.#uploads.add(upload);
    return upload;
  }

  #patch(late: Batch["late"], address: ByteAddress): void {
    const files = new Descriptors(1);
    try {
      for (const { segment, position } of late) {
        const bytes = segment.render(this.#crcOf);
        if (bytes.length !== segment.length)
          throw new Error(`${segment.length} bytes were promised, not ${bytes.length}`);
        files.write(address, bytes, 0, bytes.length, position);
      }
    } finally {
      files.closeNow();
    }
  }
}

function needsAll({ segment }: Batch["late"][number]): boolean {
  return segment.needs === "all";
}
