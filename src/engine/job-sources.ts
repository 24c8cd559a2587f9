// What a job reads, and when it opens it. A job of many deferred chunks opens those a stretch at a time, as it reaches
// them. Everything else is opened at the start, so that files share reads.
import { getOrInsert } from "../collections.ts";
import { chunkCount } from "../tensor/deferred.ts";
import { type ByteSource, type Deferred, identityOf, type Piece, rootOf } from "../tensor/source.ts";
import { asStored, filesOf, type Tensor } from "../tensor/tensor.ts";
import { DEFAULT_MEMORY, type Resources } from "./budget.ts";
import type { CrcCheck } from "./checksums.ts";
import { computedIn, computedUnder, type Inputs, openInputs } from "./inputs.ts";
import { type CheckOptions, JobChecks } from "./job-checks.ts";
import { bytesReadBy, bytesUnder, isSlot, type Plan, type PlannedFile, type Segment, type Slot } from "./plan.ts";
import { openContainers, storedTensors } from "./unpack.ts";

/** By default a stretch has 1,024 chunks: enough for neighbours to share their reads, and for many to be in flight. */
const MEMORY_PER_CHUNK = 2 ** 16;
/** A job with no more deferred chunks than would fill these opens them at its start too. */
const FEW_STRETCHES = 16;
/** Each stretch opens all the inputs of what it computes, so what is cut into more parts than this is opened once. */
const MAX_COMPUTED_PARTS = 16;

/** Tensors that are ready to be compiled. */
export class Opened {
  /** For each tensor that was asked for: the same with one piece for every element, and once open, with stored sources. */
  readonly slots = new Map<Tensor, Slot>();
  #inputs: Inputs = new Map();
  readonly #earlier: Opened | undefined;

  constructor(earlier?: Opened) {
    this.#earlier = earlier;
  }

  /** Gives all that is read for the slots. */
  async open(): Promise<Slot[]> {
    await storedTensors(this.slots);
    const read = [...this.slots.values()];
    this.#inputs = await openInputs(read);
    for (const [{ name }, operands] of this.#inputs) for (const tensor of operands) read.push({ name, tensor });
    return read;
  }

  storedOf(tensor: Tensor): Tensor {
    return this.slots.get(tensor)?.tensor ?? (this.#earlier as Opened).storedOf(tensor);
  }

  inputsOf(computed: ByteSource): readonly Tensor[] {
    return this.#inputs.get(computed) ?? (this.#earlier as Opened).inputsOf(computed);
  }
}

/** Consecutive segments, probes or slots. */
export interface Stretch<T> {
  readonly items: readonly T[];
  readonly opened: Opened;
  /** Those of the tensors that were opened for it. */
  readonly checks: readonly CrcCheck[];
}

export class JobSources {
  readonly checks: JobChecks;
  /** What the job reads, but for the deferred tensors of its files. */
  readonly given: readonly Tensor[];
  /** Those of them that wait for their stretch. */
  readonly late: Tensor[] = [];
  readonly #atStart = new Opened();
  readonly #plan: Plan;
  readonly #chunksPerStretch: number;
  readonly #opensAll: boolean;
  /** Kept for the files whose deferred tensors are opened at the start. */
  readonly #segments = new Map<PlannedFile, readonly Segment[]>();

  /** `unwritten` are read and go nowhere. */
  constructor(plan: Plan, unwritten: readonly Slot[], options: CheckOptions & Resources) {
    const given = new Map<Tensor, Slot>();
    for (const { covers } of plan) for (const [tensor, cover] of covers) getOrInsert(given, tensor, () => cover);
    for (const slot of unwritten) getOrInsert(given, slot.tensor, () => slot);
    this.#plan = plan;
    this.checks = new JobChecks(options);
    this.given = Array.from(given.values(), ({ tensor }) => tensor);
    this.#chunksPerStretch = Math.ceil((options.memory ?? DEFAULT_MEMORY) / MEMORY_PER_CHUNK);
    const counts = [
      ...this.given.map(chunksToWaitFor).map((it) => chunkCount(it)),
      ...plan.map(({ deferredChunks }) => deferredChunks),
    ];
    this.#opensAll = counts.reduce((sum, count) => sum + count, 0) <= FEW_STRETCHES * this.#chunksPerStretch;

    const { slots } = this.#atStart;
    for (const [tensor, slot] of given) {
      if (this.#opensAll || chunksToWaitFor(slot.tensor).length === 0) slots.set(tensor, slot);
      else this.late.push(slot.tensor);
    }
    for (const file of this.#opensAll ? plan.filter(({ deferredChunks }) => deferredChunks > 0) : []) {
      const segments = [...file.segments];
      this.#segments.set(file, segments);
      for (const slot of segments.filter(isSlot)) getOrInsert(slots, slot.tensor, () => slot);
    }
  }

  /** Opens what is due at the start. Gives all the bytes that the job reads, then or later. */
  async open(): Promise<ByteSource[]> {
    const read = await this.#atStart.open();
    this.checks.add(read);
    if (this.#opensAll) this.checks.waiveTheRest();
    const bytes = new Set(this.#opensAll ? [] : [...bytesReadBy(this.#plan), ...bytesUnder(this.late)]);
    for (const { tensor } of read) for (const file of filesOf(tensor)) bytes.add(file);
    return [...bytes];
  }

  /** `awaited` takes the checks of the file's sources, and loses settled ones each time that it has doubled. */
  async *stretchesOf(file: PlannedFile, awaited?: CrcCheck[]): AsyncGenerator<Stretch<Segment>> {
    const slotsOf = (segment: Segment): Slot[] => (isSlot(segment) ? [segment] : []);
    let unsettled = 0;
    for await (const stretch of this.stretches(this.#segments.get(file) ?? file.segments, slotsOf, file.covers)) {
      if (awaited) this.#await(stretch, awaited);
      if (awaited && awaited.length > 2 * unsettled) {
        for (const check of awaited.splice(0)) if (!check.isSettled) awaited.push(check);
        unsettled = awaited.length;
      }
      yield stretch;
    }
  }

  /** Each is opened when it is asked for. */
  async *stretches<T>(
    items: Iterable<T>,
    slotsOf: (item: T) => readonly Slot[],
    covers?: PlannedFile["covers"],
  ): AsyncGenerator<Stretch<T>> {
    const upcoming = this.#divide(items, slotsOf);
    for (const first of upcoming) {
      // Among thousands of ranks a stretch has one item of each file, so headers are read for many stretches at once.
      const files = bytesUnder(first.late.map(({ tensor }) => tensor)).length;
      const together = [first];
      while (together.length < FEW_STRETCHES * Math.min(files / this.#chunksPerStretch, 1)) {
        const { done, value } = upcoming.next();
        if (done) break;
        together.push(value);
      }
      const chunks =
        together.length > 1 ? together.flatMap(({ late }) => late.flatMap((it) => chunksToWaitFor(it.tensor))) : [];
      await openContainers(chunks.map(asStored));
      for (const { items, late } of together) {
        const opened = new Opened(this.#atStart);
        for (const slot of late) opened.slots.set(slot.tensor, covers?.get(slot.tensor) ?? slot);
        yield { items, opened, checks: this.checks.add(await opened.open()) };
      }
    }
  }

  /** Gives each stretch's items, and those of their slots that are not open. */
  *#divide<T>(all: Iterable<T>, slotsOf: (item: T) => readonly Slot[]): Generator<{ items: T[]; late: Slot[] }> {
    let [items, late, chunks]: [T[], Slot[], number] = [[], [], 0];
    for (const item of all) {
      items.push(item);
      for (const slot of slotsOf(item)) {
        if (this.#atStart.slots.has(slot.tensor)) continue;
        late.push(slot);
        chunks += chunkCount(chunksToWaitFor(slot.tensor));
      }
      if (chunks < this.#chunksPerStretch) continue;
      yield { items, late };
      [items, late, chunks] = [[], [], 0];
    }
    if (items.length > 0) yield { items, late };
  }

  /** Adds the checks of a stretch's sources. */
  #await({ items, opened }: Stretch<Segment>, awaited: CrcCheck[]): void {
    const visit = (tensors: readonly Tensor[]): void => {
      for (const { pieces } of tensors) {
        for (const { source } of pieces) {
          const check = this.checks.get(source);
          if (check) awaited.push(check);
        }
      }
      for (const computed of computedIn(tensors)) visit(opened.inputsOf(computed));
    };
    visit(items.filter(isSlot).map(({ tensor }) => opened.storedOf(tensor)));
  }
}

/** The deferred chunks that a tensor reads, itself or through inputs, if it can be opened in a stretch. */
function chunksToWaitFor(tensor: Tensor): Deferred {
  if (tensor.deferred) return tensor.deferred;
  const computed = computedIn([tensor]);
  if (computed.length === 0) return [];
  if (computed.reduce((sum, { size }) => sum + size, 0) > MAX_COMPUTED_PARTS * tensor.byteLength) return [];
  const inputs = computedUnder([tensor]).flatMap(({ inputs = [] }) => inputs);
  // What other containers hold, such as a compressed stream, decides how the job runs.
  const isUnknown = ({ source }: Piece): boolean =>
    rootOf(source).kind === "packed" && typeof identityOf(source) !== "number";
  if ([tensor, ...inputs].some(({ listed }) => listed.some(isUnknown))) return [];
  return inputs.flatMap(({ deferred = [] }) => deferred);
}
