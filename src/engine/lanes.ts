import { setImmediate } from "node:timers/promises";
import { REQUESTS_IN_FLIGHT } from "../concurrency.ts";
import type { ByteSink } from "../storage/storage.ts";
import { type Batch, isPrivate } from "./batch.ts";
import {
  type ArenaLayout,
  arenaLayout,
  BYTES_PER_THREAD,
  DEFAULT_MEMORY,
  type FormulaNeeds,
  type Resources,
} from "./budget.ts";
import type { BatchSize } from "./compile.ts";
import type { Assignment } from "./file-writer.ts";
import { Machine, type Task } from "./machine.ts";
import type { Outcome } from "./program.ts";
import { FailedRead } from "./read-ahead.ts";
import { SerialQueue } from "./serial-queue.ts";
import type { Thread } from "./threads.ts";

/** Long enough that handing a batch over costs nothing, short enough that threads end together. */
const BATCH_TILES = 8;
/** Batches queued at a worker, so that it has work while the calling thread runs one of its own. */
const QUEUE_DEPTH = 3;
/** A lane that waits on the network needs about this much memory to be worth having. */
const WAITING_LANE_BYTES = 2 ** 22;
/** Decoders run on Node's thread pool, which has this many threads. */
const MAX_DECODING_LANES = 4;

/** Gives a lane its next batch, or nothing once there is none left. The lanes of one thread share a `runner` index. */
export type Supply = (runner: number, partBuffer?: (length: number) => Uint8Array) => Promise<Assignment | undefined>;

interface Lane {
  readonly runner: number;
  /** Which of its thread's arenas it works in. */
  readonly arena: number;
  readonly thread?: Thread;
}

export interface LaneOptions extends Resources {
  signal?: AbortSignal;
  background?: boolean;
  maxGap?: number;
}

export interface JobTraits {
  /** What it writes or examines. */
  readonly bytes: number;
  /** Some source is asynchronous, and gains from overlapping reads. */
  readonly remote: boolean;
  /** How many sources must be read in order. */
  readonly serial: number;
  readonly formulas: FormulaNeeds;
  readonly sink?: ByteSink;
}

/**
 * The lanes that run a job. A lane takes a batch, runs it and reports, over and over. Local jobs have lanes for each
 * thread; jobs that wait on a network have many, each with an arena of its own; jobs that wait on decoders have a few.
 */
export class Lanes {
  readonly layout: ArenaLayout;
  readonly filesAtOnce: number;
  readonly #lanes: Lane[] = [];
  /** What a lane may hold of fetched bytes, and again of a part. */
  readonly #bufferBytes: number;
  readonly #signal: AbortSignal | undefined;
  readonly #settle: (batch: Batch, outcome: Outcome) => void;
  /** How many more batches may fail with repeated requests before the job stops trying them. A small job never does. */
  #missesLeft: number;
  readonly #decodesSideBySide: boolean = false;

  constructor(
    threads: Thread[],
    options: LaneOptions,
    traits: JobTraits,
    settle: (batch: Batch, outcome: Outcome) => void,
  ) {
    const { memory = DEFAULT_MEMORY, background, signal, maxGap } = options;
    const { formulas } = traits;
    const partSize = traits.sink && "partSize" in traits.sink ? traits.sink.partSize : undefined;
    this.#signal = signal;
    this.#settle = settle;
    this.#missesLeft = threads.length > 0 || traits.bytes > BYTES_PER_THREAD ? REQUESTS_IN_FLIGHT : 0;
    if (traits.remote || traits.serial || partSize !== undefined) {
      const affordable = Math.floor(memory / (WAITING_LANE_BYTES + (partSize ?? 0)));
      // Parts leave in order, so a lane that ran ahead would have to hold all that it decoded.
      const decoders = partSize === undefined ? Math.min(traits.serial, 2 * threads.length + 1, MAX_DECODING_LANES) : 1;
      const count = Math.max(1, Math.min(traits.serial ? decoders : REQUESTS_IN_FLIGHT, affordable));
      this.#decodesSideBySide = traits.serial > 0 && count > 1;
      // Sending parts is the calling thread's work, and most of such a job.
      const helpers = traits.serial || partSize !== undefined ? [] : threads;
      const hosts = background && helpers.length > 0 ? helpers : [undefined, ...helpers];
      for (let runner = 0; runner < count; runner++) {
        this.#lanes.push({ runner, arena: runner, thread: hosts[runner % hosts.length] });
      }
      this.#bufferBytes = Math.min(WAITING_LANE_BYTES, Math.ceil(memory / count / (partSize === undefined ? 2 : 4)));
      const layout = arenaLayout(memory / 4, count, { threads: helpers.length + 1, formulas, maxGap });
      this.layout = { ...layout, aheadBytes: this.#bufferBytes };
      this.filesAtOnce = Math.min(count, 4);
      return;
    }
    for (const [runner, thread] of threads.entries()) {
      for (let depth = 0; depth < QUEUE_DEPTH; depth++) this.#lanes.push({ runner: runner + 1, arena: 0, thread });
    }
    if (!background || threads.length === 0) this.#lanes.push({ runner: 0, arena: 0 });
    this.layout = arenaLayout(memory, threads.length + 1, { threads: threads.length + 1, formulas, maxGap });
    this.#bufferBytes = BATCH_TILES * this.layout.tileBytes;
    this.filesAtOnce = threads.length + 1;
  }

  batchSize(sink?: ByteSink): BatchSize {
    const least = sink && "partSize" in sink ? sink.partSize : 0;
    return { usual: Math.max(least, this.#bufferBytes), least };
  }

  /** Runs batches until the supply ends. After a failure, lanes finish the batch they are on and take no more. */
  async work(supply: Supply): Promise<void> {
    const machine = new Machine(this.layout);
    const failures: unknown[] = [];
    const queue = this.#decodesSideBySide ? new SerialQueue(() => supply(0)) : undefined;
    let drain = (): void => {};
    const drained = new Promise<false>((resolve) => {
      drain = () => resolve(false);
    });
    const runLane = async ({ runner, arena, thread }: Lane): Promise<void> => {
      // A job that ends before a worker has started does not wait for it. One whose worker fails to start goes on here.
      const usable = thread && (await Promise.race([thread.ready, drained])) ? thread : undefined;
      const Memory = usable ? SharedArrayBuffer : ArrayBuffer;
      let part: Uint8Array = new Uint8Array(0);
      const partBuffer = (length: number): Uint8Array => {
        if (part.length < length) part = new Uint8Array(new Memory(length + this.layout.tileBytes));
        return part.subarray(0, length);
      };
      let assignment: Assignment | undefined;
      try {
        while (failures.length === 0) {
          this.#signal?.throwIfAborted();
          assignment = await (queue ? queue.take() : supply(runner, partBuffer));
          if (!assignment) break;
          this.#settle(assignment.batch, await this.#run(assignment, machine, arena, usable));
          await assignment.done();
        }
      } catch (error) {
        failures.push(error);
        assignment?.fail(error);
        queue?.fail(error);
      }
      drain();
    };
    await Promise.all(this.#lanes.map(runLane));
    await machine.close().catch((error) => failures.push(error));
    if (failures.length > 0) throw failures[0];
  }

  async #run({ batch, output }: Assignment, machine: Machine, arena: number, thread?: Thread): Promise<Outcome> {
    const endpoints = [output, ...batch.sources.map(({ address }) => address)];
    const run = async (on: Thread | undefined, remotes?: Task["remotes"]): Promise<Outcome> => {
      const task = { program: { code: new Float64Array(batch.code), endpoints }, arena, remotes };
      if (on && !batch.pinned && !isPrivate(output)) return on.run(task, this.layout);
      // Let signals, timers and the workers' replies in.
      await setImmediate();
      return machine.run(task, [undefined, ...batch.sources]).catch((error) => {
        throw error instanceof FailedRead ? batch.explain(error.cause, error.at) : error;
      });
    };
    if (endpoints.every(Boolean)) return run(thread);

    const remotes = [undefined, ...batch.sources].map((bytes) => {
      const request = bytes?.latestRequest?.();
      return request && { request, cheapGap: bytes?.cheapGap };
    });
    if (this.#missesLeft > 0 && endpoints.every((address, index) => address ?? remotes[index])) {
      const outcome = await run(thread, remotes).catch(() => undefined);
      const isHit = outcome && !outcome.failure;
      this.#missesLeft = isHit ? Math.min(this.#missesLeft + 1, 2 * REQUESTS_IN_FLIGHT) : this.#missesLeft - 1;
      if (isHit) return outcome;
    }
    // The sources' own reads sign, retry and explain. A batch that is run again writes the same bytes again.
    return run(undefined);
  }
}
