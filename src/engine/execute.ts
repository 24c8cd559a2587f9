import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { ByteSink } from "../storage/storage.ts";
import { type ByteSource, rootOf, type StoredSource } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import { type Resources, threadCount } from "./budget.ts";
import { type CrcCheck, chooseChecks, type Tally } from "./checksums.ts";
import { compileChecks, compileFile } from "./compile.ts";
import { FileWriter } from "./file-writer.ts";
import { formulaNeeds, type Inputs, openInputs } from "./inputs.ts";
import { Lanes, type Supply } from "./lanes.ts";
import { type Plan, type PlannedFile, planBytes, type Slot } from "./plan.ts";
import { compileProbes, type Probe } from "./probes.ts";
import type { Overflow } from "./program.ts";
import { summaryProbes } from "./summaries.ts";
import { Thread } from "./threads.ts";
import { assertUndamaged, openContainers, unpacked } from "./unpack.ts";

/** How far a job has come. */
export interface Progress {
  /** Bytes written so far; or read, in a job that writes nothing. */
  readonly bytesDone: number;
  /** Bytes in all. */
  readonly bytesTotal: number;
  /** Set while sources are downloaded, or read for their scales and norms. The job proper then counts from 0 again. */
  readonly stage?: "download" | "measure";
}

export interface ExecuteOptions extends Resources {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  /**
   * Check the stored CRC of each range of which the job takes at least this share, reading the rest for the purpose.
   * The default, 1, checks only what is read in full anyway; `Infinity` checks nothing.
   */
  checkShare?: number;
  /**
   * Checks that go on across jobs, for ranks that each read part of a range. A job that writes adds what it reads to
   * them, and reads nothing more. A job that only examines completes those of `alsoCheck`.
   */
  sharedChecks?: Map<StoredSource, CrcCheck>;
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
  /** Called once a file is complete and its sources have passed their checks. */
  onFileDone?: (file: PlannedFile) => void | Promise<void>;
  /** Leave the calling thread free: copy on workers, as far as the memory involved is shared. */
  background?: boolean;
  /** The most unwanted bytes to read through, rather than make another call. */
  maxGap?: number;
}

/** Files that may be waiting for their sync, each with a descriptor. */
const MAX_FINISHING = 16;

/**
 * Runs a plan: the one place where tensor bytes move. It returns the CRC-32 of each slot that asked for one. When it
 * throws, no thread is still writing.
 */
export async function execute(
  plan: Plan,
  createSink: (file: PlannedFile) => Promise<ByteSink>,
  options: ExecuteOptions = {},
): Promise<Map<Slot, number>> {
  options.signal?.throwIfAborted();
  const slots = new Map(plan.flatMap((file) => [...file.covers]));
  for (const slot of options.alsoCheck ?? []) slots.set(slot, slot.tensor);
  for (const probe of options.probes ?? []) for (const slot of probe.slots) slots.set(slot, slot.tensor);
  await finishSummaries(slots.values(), options);
  const jobBytes = [...slots.values()].reduce((sum, tensor) => sum + tensor.byteLength, 0);
  // Workers start first, since they can do that while the containers are opened.
  const wanted = threadCount(options, jobBytes) - (options.background ? 0 : 1);
  const threads = Thread.borrow(wanted);
  const job = new Job(plan, createSink, options);
  try {
    const tensors = await storedTensors(slots);
    const checksums = await job.run(tensors, await openInputs(tensors), threads);
    await Promise.all(threads.splice(0).map((thread) => thread.giveBack()));
    return checksums;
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

async function storedTensors(slots: Map<Slot, Tensor>): Promise<Map<Slot, Tensor>> {
  await openContainers(slots.values());
  for (const [slot, tensor] of slots) {
    const stored = unpacked(tensor);
    assertUndamaged(stored, slot.name);
    slots.set(slot, stored);
  }
  return slots;
}

class Job {
  readonly #plan: Plan;
  readonly #createSink: (file: PlannedFile) => Promise<ByteSink>;
  readonly #options: ExecuteOptions;
  readonly #tallies = new Map<Slot, Tally>();
  readonly #sinks = new Set<{ abort(): Promise<void> }>();
  readonly #finishing = new Set<Promise<void>>();
  /** Complete files, each with the checks that it still waits for. */
  readonly #unproven = new Map<PlannedFile, CrcCheck[]>();
  #checksOf: (file: PlannedFile) => CrcCheck[] = () => [];

  constructor(plan: Plan, createSink: (file: PlannedFile) => Promise<ByteSink>, options: ExecuteOptions) {
    this.#plan = plan;
    this.#createSink = createSink;
    this.#options = options;
  }

  async run(tensors: Map<Slot, Tensor>, inputs: Inputs, threads: Thread[]): Promise<Map<Slot, number>> {
    const { sharedChecks, checkShare = sharedChecks ? 0 : 1 } = this.#options;
    const { onProgress, onDamage, probes = [] } = this.#options;
    const named = Array.from(tensors, ([slot, tensor]) => [slot.name, tensor] as const);
    for (const [{ name }, operands] of inputs) for (const operand of operands) named.push([name, operand]);
    const checks = checkShare > 1 ? new Map<StoredSource, CrcCheck>() : chooseChecks(named, checkShare, sharedChecks);
    this.#checksOf = ({ covers }) =>
      [...covers.keys()].flatMap((slot) =>
        (tensors.get(slot) as Tensor).pieces.flatMap(({ source }) => checks.get(rootOf(source) as StoredSource) ?? []),
      );
    // The first sink shows what kind they are, which decides how the memory is shared out.
    const firstSink = this.#plan.length > 0 ? await this.#createSink(this.#plan[0]) : undefined;
    if (firstSink) this.#sinks.add(firstSink);

    const writes = this.#plan.length > 0;
    const bytesTotal = writes ? planBytes(this.#plan) : examinedBytes(probes, checks.values());
    let bytesDone = 0;
    const lanes = new Lanes(
      threads,
      this.#options,
      { ...sourceTraits(named.map(([, tensor]) => tensor)), formulas: formulaNeeds(inputs), sink: firstSink },
      (batch, outcome) => {
        batch.settle(outcome, (error, check) => {
          if (!onDamage) throw error;
          onDamage(error, check.source);
        });
        // Probes write nothing, and judge what they are shown.
        if (outcome.overflow && batch.length > 0) {
          const tensor = batch.tensorAt(outcome.overflow.at);
          if (!this.#options.allow?.includes("overflow")) throw overflowError(outcome.overflow, tensor);
          this.#options.onOverflow?.(tensor);
        }
        const bytes = writes ? batch.length : batch.probed + batch.checked;
        bytesDone += bytes;
        if (bytes > 0) onProgress?.({ bytesDone, bytesTotal });
      },
    );
    const context = { layout: lanes.layout, checks, tensors, inputs, tallies: this.#tallies };
    const start = async (file: PlannedFile): Promise<FileWriter> => {
      const sink = firstSink && file === this.#plan[0] ? firstSink : await this.#createSink(file);
      this.#sinks.add(sink);
      const writer = new FileWriter(sink, compileFile(file, context, lanes.batchSize(sink)), (slot) =>
        this.#crcOf(slot),
      );
      this.#sinks.delete(sink);
      this.#sinks.add(writer);
      return writer;
    };
    await lanes.work(this.#fileSupply(start, lanes.filesAtOnce));
    const remaining = (function* (): Generator<Batch> {
      yield* compileProbes(probes, context, lanes.batchSize().usual);
      if (!(writes && sharedChecks)) yield* compileChecks(context, lanes.batchSize().usual);
    })();
    await lanes.work(async () => {
      const { value: batch } = remaining.next();
      return batch && { batch, output: { path: "" }, done: async () => {}, fail: () => {} };
    });
    await Promise.all(this.#finishing);
    await this.#reportProven();
    return new Map(Array.from(this.#tallies.keys(), (slot) => [slot, this.#crcOf(slot)]));
  }

  async abort(): Promise<void> {
    await Promise.allSettled(this.#finishing);
    await Promise.allSettled(Array.from(this.#sinks, (sink) => sink.abort()));
  }

  /** Gives each runner a file of its own while there are any, because threads that write one file take turns. */
  #fileSupply(start: (file: PlannedFile) => Promise<FileWriter>, filesAtOnce: number): Supply {
    const openFiles: ({ file: PlannedFile; writer: Promise<FileWriter> } | undefined)[] = [];
    let next = 0;
    return async (runner, partBuffer) => {
      for (;;) {
        while (this.#finishing.size >= MAX_FINISHING) await Promise.race(this.#finishing);
        const own = runner % filesAtOnce;
        if (!openFiles[own] && next < this.#plan.length) {
          const file = this.#plan[next++];
          openFiles[own] = { file, writer: start(file) };
        }
        const index = openFiles[own] ? own : openFiles.findIndex(Boolean);
        const open = openFiles[index];
        if (!open) return undefined;
        const writer = await open.writer;
        if (writer.exhausted) continue;
        const assignment = writer.take(partBuffer);
        if (writer.exhausted) {
          openFiles[index] = undefined;
          this.#finish(writer, open.file);
        }
        return assignment;
      }
    };
  }

  #finish(writer: FileWriter, file: PlannedFile): void {
    const finishing = writer.finish().then(async () => {
      this.#sinks.delete(writer);
      if (this.#options.onFileDone) this.#unproven.set(file, this.#checksOf(file));
      await this.#reportProven();
      this.#finishing.delete(finishing);
    });
    // One that fails stays in the set, and is thrown from there.
    finishing.catch(() => {});
    this.#finishing.add(finishing);
  }

  async #reportProven(): Promise<void> {
    for (const [file, checks] of this.#unproven) {
      while (checks.at(-1)?.complete && !checks.at(-1)?.damage) checks.pop();
      if (checks.length === 0 && this.#unproven.delete(file)) await this.#options.onFileDone?.(file);
    }
  }

  #crcOf(slot: Slot): number {
    const tally = this.#tallies.get(slot);
    if (!tally?.complete) throw new RestitchError("invalid", "its checksum is not known yet", { tensor: slot.name });
    return tally.crc;
  }
}

function overflowError({ value, dtype }: Overflow, tensor: string | undefined): RestitchError {
  return new RestitchError("invalid", `it holds ${value}, which is too large for ${dtype} and would become infinity`, {
    tensor,
    hint: `Use a dtype with a wider range. To go on all the same, pass ${option("allow", ["overflow"])}`,
  });
}

function examinedBytes(probes: readonly Probe[], checks: Iterable<CrcCheck>): number {
  let bytes = 0;
  for (const { slots } of probes) for (const { tensor } of slots) bytes += tensor.byteLength;
  for (const { length } of checks) bytes += length;
  return bytes;
}

function sourceTraits(tensors: Iterable<Tensor>): { remote: boolean; serial: number } {
  const serial = new Set<ByteSource>();
  let remote = false;
  for (const { pieces } of tensors) {
    for (const piece of pieces) {
      const { bytes } = rootOf(piece.source) as StoredSource;
      if (bytes.serial) serial.add(bytes);
      else if (!bytes.address && !bytes.formula) remote = true;
    }
  }
  return { remote, serial: serial.size };
}
