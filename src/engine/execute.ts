import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { ByteSink } from "../storage/storage.ts";
import { volume } from "../tensor/box.ts";
import { itemSize } from "../tensor/dtype.ts";
import type { ByteSource, StoredSource } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import { type Resources, threadCount } from "./budget.ts";
import type { CrcCheck, Tally } from "./checksums.ts";
import { type BatchSize, compileChecks, compileFile, type JobContext } from "./compile.ts";
import { FileWriter } from "./file-writer.ts";
import { formulaNeeds } from "./inputs.ts";
import type { CheckOptions } from "./job-checks.ts";
import { JobSources } from "./job-sources.ts";
import { Lanes, type Supply } from "./lanes.ts";
import { isSlot, type Plan, type PlannedFile, planBytes, type Slot } from "./plan.ts";
import { compileProbes, type Probe } from "./probes.ts";
import type { Overflow } from "./program.ts";
import { summaryProbes } from "./summaries.ts";
import { Thread } from "./threads.ts";

/** How far a job has come. */
export interface Progress {
  /** Bytes written so far; or read, in a job that writes nothing. */
  readonly bytesDone: number;
  /** Bytes in all. */
  readonly bytesTotal: number;
  /** Set while sources are downloaded, or read for their scales and norms. The job proper then counts from 0 again. */
  readonly stage?: "download" | "measure";
}

export interface ExecuteOptions extends Resources, CheckOptions {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  /** With "overflow" among these, a cast may turn a finite value into infinity, as torch's does. */
  allow?: readonly string[];
  /** Told of a tensor in which that happened, though not of every one. */
  onOverflow?: (tensor: string | undefined) => void;
  /** Tensors that go nowhere, and whose stored CRCs are checked all the same. */
  alsoCheck?: readonly Slot[];
  /** Measures to take of values. */
  probes?: readonly Probe[];
  /** Takes each failed check, which otherwise ends the job. */
  onDamage?: (error: RestitchError, source: StoredSource) => void;
  /** Takes the CRC-32 of each slot that asked for one, once its file is complete. The slots must last. */
  onChecksum?: (slot: Slot, crc: number) => void;
  /** Called once a file is complete and its sources have passed their checks. */
  onFileDone?: (file: PlannedFile) => void | Promise<void>;
  /** Leave the calling thread free: copy on workers, as far as the memory involved is shared. */
  background?: boolean;
  /** The most unwanted bytes to read through, rather than make another call. */
  maxGap?: number;
}

type CreateSink = (file: PlannedFile) => Promise<ByteSink>;

/** Files that may be waiting for their sync, each with a descriptor. */
const MAX_FINISHING = 16;

/** Runs a plan: the one place where tensor bytes move. When it throws, no thread is still writing. */
export async function execute(plan: Plan, createSink: CreateSink, options: ExecuteOptions = {}): Promise<void> {
  options.signal?.throwIfAborted();
  const unwritten = [...(options.alsoCheck ?? []), ...(options.probes ?? []).flatMap(({ slots }) => slots)];
  const sources = new JobSources(plan, unwritten, options);
  await finishSummaries(sources.given, options);
  const jobBytes = unwritten.reduce((sum, { tensor }) => sum + tensor.byteLength, planBytes(plan));
  // Workers start first, since they can do that while the containers are opened.
  const threads = Thread.borrow(threadCount(options, jobBytes) - (options.background ? 0 : 1));
  const job = new Job(plan, sources, createSink, options);
  try {
    await job.run(threads);
    await Promise.all(threads.splice(0).map((thread) => thread.giveBack()));
  } catch (error) {
    await Promise.allSettled(threads.map((thread) => thread.giveBack()));
    await job.abort();
    throw error;
  }
}

/** Runs a job that writes nothing: only `probes` and `alsoCheck`. */
export async function examine(options: ExecuteOptions): Promise<void> {
  await execute([], () => Promise.reject(new Error("an empty plan has no files")), options);
}

/** The job proper reads the same bytes again, and checks them. */
async function finishSummaries(tensors: Iterable<Tensor>, options: ExecuteOptions): Promise<void> {
  const probes = summaryProbes(tensors);
  if (probes.length === 0) return;
  const { memory, threads, signal, background } = options;
  const onProgress = (progress: Progress): void => options.onProgress?.({ ...progress, stage: "measure" });
  await examine({ memory, threads, signal, background, onProgress, probes, checkShare: Number.POSITIVE_INFINITY });
}

/** A file that is being written. */
interface OpenFile {
  readonly file: PlannedFile;
  readonly writer: FileWriter;
  readonly tallies: WeakMap<Slot, Tally>;
  /** The checks of its sources that other batches than its own may have to complete. */
  readonly checks: CrcCheck[];
}

class Job {
  readonly #plan: Plan;
  readonly #sources: JobSources;
  readonly #createSink: CreateSink;
  readonly #options: ExecuteOptions;
  readonly #sinks = new Set<{ abort(): Promise<void> }>();
  readonly #finishing = new Set<Promise<void>>();
  /** Complete files, each with the checks that it still waits for. */
  readonly #unproven = new Map<PlannedFile, CrcCheck[]>();

  constructor(plan: Plan, sources: JobSources, createSink: CreateSink, options: ExecuteOptions) {
    this.#plan = plan;
    this.#sources = sources;
    this.#createSink = createSink;
    this.#options = options;
  }

  async run(threads: Thread[]): Promise<void> {
    const { onProgress, onDamage, probes = [] } = this.#options;
    const traits = sourceTraits(await this.#sources.open());
    const { given, checks } = this.#sources;
    // The first sink shows what kind they are, which decides how the memory is shared out.
    const firstSink = this.#plan.length > 0 ? await this.#createSink(this.#plan[0]) : undefined;
    if (firstSink) this.#sinks.add(firstSink);

    const writes = this.#plan.length > 0;
    const bytesTotal = writes ? planBytes(this.#plan) : examinedBytes(probes, this.#sources);
    let bytesDone = 0;
    const lanes = new Lanes(
      threads,
      this.#options,
      { ...traits, bytes: bytesTotal, formulas: formulaNeeds(given), sink: firstSink },
      (batch, outcome) => {
        batch.settle(outcome, (check) => {
          const { damage } = check;
          if (!damage) checks.retire(check);
          else if (onDamage) onDamage(damage, check.source);
          else throw damage;
        });
        // Probes write nothing, and judge what they are shown.
        if (outcome.overflow && batch.length > 0) {
          const tensor = batch.tensorAt(outcome.overflow.at);
          if (!this.#options.allow?.includes("overflow")) throw overflowError(outcome.overflow, tensor);
          this.#options.onOverflow?.(tensor);
        }
        const bytes = writes ? batch.length : batch.probed + batch.checked;
        bytesDone = Math.min(bytesDone + bytes, bytesTotal);
        if (bytes > 0) onProgress?.({ bytesDone, bytesTotal });
      },
    );
    const context = { layout: lanes.layout, checks };
    const start = async (file: PlannedFile): Promise<OpenFile> => {
      const sink = firstSink && file === this.#plan[0] ? firstSink : await this.#createSink(file);
      return this.#open(file, sink, context, lanes.batchSize(sink));
    };
    await lanes.work(this.#fileSupply(start, lanes.filesAtOnce));
    const remaining = this.#unwrittenBatches(context, lanes.batchSize().usual);
    await lanes.work(async () => {
      const { value: batch } = await remaining.next();
      return batch && { batch, output: { path: "" }, done: async () => {}, fail: () => {} };
    });
    if (bytesDone < bytesTotal) onProgress?.({ bytesDone: bytesTotal, bytesTotal });
    await Promise.all(this.#finishing);
    await this.#reportProven();
  }

  /** What follows the files: the probes, and then what the checks still lack. */
  async *#unwrittenBatches(job: JobContext, batchBytes: number): AsyncGenerator<Batch> {
    const { probes = [], alsoCheck = [], sharedChecks } = this.#options;
    const sources = this.#sources;
    for await (const { items, opened } of sources.stretches(probes, ({ slots }) => slots)) {
      yield* compileProbes(items, { ...job, opened }, batchBytes);
    }
    if (sharedChecks && this.#plan.length > 0) return;
    for await (const { checks } of sources.stretches(alsoCheck, (slot) => [slot])) {
      yield* compileChecks(
        checks.filter((check) => job.checks.isWorthwhile(check)),
        job,
        batchBytes,
      );
    }
    job.checks.waiveTheRest();
    yield* compileChecks(job.checks.values(), job, batchBytes);
  }

  async abort(): Promise<void> {
    await Promise.allSettled(this.#finishing);
    await Promise.allSettled(Array.from(this.#sinks, (sink) => sink.abort()));
  }

  #open(file: PlannedFile, sink: ByteSink, context: JobContext, size: BatchSize): OpenFile {
    const [tallies, checks]: [WeakMap<Slot, Tally>, CrcCheck[]] = [new WeakMap(), []];
    const stretches = this.#sources.stretchesOf(file, this.#options.onFileDone && checks);
    const batches = compileFile(stretches, context, size, tallies);
    const writer = new FileWriter(sink, batches, (slot) => crcOf(slot, tallies));
    this.#sinks.delete(sink);
    this.#sinks.add(writer);
    return { file, writer, tallies, checks };
  }

  /** Gives each runner a file of its own while there are any, because threads that write one file take turns. */
  #fileSupply(start: (file: PlannedFile) => Promise<OpenFile>, filesAtOnce: number): Supply {
    const openFiles: (Promise<OpenFile> | undefined)[] = [];
    let next = 0;
    return async (runner, partBuffer) => {
      for (;;) {
        while (this.#finishing.size >= MAX_FINISHING) await Promise.race(this.#finishing);
        const own = runner % filesAtOnce;
        if (!openFiles[own] && next < this.#plan.length) openFiles[own] = start(this.#plan[next++]);
        const index = openFiles[own] ? own : openFiles.findIndex(Boolean);
        const opening = openFiles[index];
        if (!opening) return undefined;
        const open = await opening;
        const assignment = await open.writer.take(partBuffer);
        if (assignment) return assignment;
        if (openFiles[index] !== opening) continue;
        openFiles[index] = undefined;
        this.#finish(open);
      }
    };
  }

  #finish({ file, writer, tallies, checks }: OpenFile): void {
    const { onChecksum, onFileDone } = this.#options;
    const finishing = writer.finish().then(async () => {
      this.#sinks.delete(writer);
      for (const segment of onChecksum ? file.segments : []) {
        if (isSlot(segment) && segment.checksum) onChecksum?.(segment, crcOf(segment, tallies));
      }
      if (onFileDone) this.#unproven.set(file, checks);
      await this.#reportProven();
      this.#finishing.delete(finishing);
    });
    // One that fails stays in the set, and is thrown from there.
    finishing.catch(() => {});
    this.#finishing.add(finishing);
  }

  async #reportProven(): Promise<void> {
    for (const [file, checks] of this.#unproven) {
      while (checks.at(-1)?.isSettled) checks.pop();
      if (checks.length === 0 && this.#unproven.delete(file)) await this.#options.onFileDone?.(file);
    }
  }
}

function crcOf(slot: Slot, tallies: WeakMap<Slot, Tally>): number {
  const tally = tallies.get(slot);
  if (!tally?.complete) throw new RestitchError("invalid", "its checksum is not known yet", { tensor: slot.name });
  return tally.crc;
}

function overflowError({ value, dtype }: Overflow, tensor: string | undefined): RestitchError {
  return new RestitchError("invalid", `it holds ${value}, which is too large for ${dtype} and would become infinity`, {
    tensor,
    hint: `Use a dtype with a wider range. To go on all the same, pass ${option("allow", ["overflow"])}`,
  });
}

/** For chunks that are not open yet it is a guess: that all of a stored tensor's are checked. */
function examinedBytes(probes: readonly Probe[], { checks, late }: JobSources): number {
  let bytes = 0;
  for (const { slots } of probes) for (const { tensor } of slots) bytes += tensor.byteLength;
  for (const { length } of checks.values()) bytes += length;
  const unopened = checks.isOff ? [] : late.flatMap(({ deferred = [] }) => deferred.map(({ chunks }) => chunks));
  for (const { dtype, shape } of new Set(unopened)) bytes += volume(shape) * itemSize(dtype);
  return bytes;
}

function sourceTraits(sources: readonly ByteSource[]): { remote: boolean; serial: number } {
  return {
    remote: sources.some(({ serial, address, formula }) => !serial && !address && !formula),
    serial: sources.filter(({ serial }) => serial).length,
  };
}
