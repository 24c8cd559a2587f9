// What a job reads, and when it opens it. Listed tensors are opened at its start, since any two may share a source and
// its check. A deferred tensor reads the whole of its sources, so it can wait until its stretch of a file is written.
import { type ByteSource, rootOf, type StoredSource } from "../tensor/source.ts";
import { filesOf, freshPieces, Tensor } from "../tensor/tensor.ts";
import { DEFAULT_MEMORY, type Resources } from "./budget.ts";
import { type CrcCheck, chooseChecks } from "./checksums.ts";
import { bytesReadBy } from "./fingerprint.ts";
import { type Inputs, openInputs } from "./inputs.ts";
import { isSlot, type Plan, type PlannedFile, type Segment, type Slot } from "./plan.ts";
import { storedTensors } from "./unpack.ts";

/** By default a stretch has 1,024 pieces: enough for neighbours to share their reads, and for many to be in flight. */
const MEMORY_PER_PIECE = 2 ** 16;
/** A job with no more deferred pieces than would fill these opens them at its start too, so that its files share reads. */
const FEW_STRETCHES = 16;

export interface CheckOptions {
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
}

/** Tensors that are ready to be compiled. */
export interface Opened {
  /** For each tensor that was asked for: the same, in terms of stored sources. */
  readonly tensors: ReadonlyMap<Tensor, Slot>;
  readonly checks: ReadonlyMap<StoredSource, CrcCheck>;
}

/** Consecutive segments, with those of their tensors that the job did not open at its start. */
export interface Stretch extends Opened {
  readonly segments: readonly Segment[];
}

export class JobSources implements Opened {
  readonly tensors = new Map<Tensor, Slot>();
  checks = new Map<StoredSource, CrcCheck>();
  inputs: Inputs = new Map();
  readonly #plan: Plan;
  readonly #checkShare: number;
  readonly #sharedChecks: CheckOptions["sharedChecks"];
  readonly #piecesPerStretch: number;
  /** Kept for the files whose deferred tensors are opened at the start. */
  readonly #segments = new Map<PlannedFile, readonly Segment[]>();

  /** `unwritten` are read and go nowhere. */
  constructor(plan: Plan, unwritten: readonly Slot[], options: CheckOptions & Resources) {
    const { memory = DEFAULT_MEMORY, sharedChecks, checkShare = sharedChecks ? 0 : 1 } = options;
    [this.#plan, this.#checkShare, this.#sharedChecks] = [plan, checkShare, sharedChecks];
    this.#piecesPerStretch = Math.ceil(memory / MEMORY_PER_PIECE);
    const deferred = plan.reduce((sum, file) => sum + file.deferredPieces, 0);
    // Shared checks know a source by its identity, which only the pieces that are kept have.
    const opensAll = sharedChecks !== undefined || deferred <= FEW_STRETCHES * this.#piecesPerStretch;
    const add = (tensor: Tensor, slot: Slot): unknown => this.tensors.has(tensor) || this.tensors.set(tensor, slot);
    for (const file of plan) {
      for (const [tensor, cover] of file.covers) add(tensor, cover);
      if (!opensAll || file.deferredPieces === 0) continue;
      const { segments } = file;
      this.#segments.set(file, segments);
      for (const slot of segments.filter(isSlot)) add(slot.tensor, slot);
    }
    for (const slot of unwritten) add(slot.tensor, slot);
  }

  /** Opens what is due at the start. Gives all the bytes that the job reads, then or later. */
  async open(): Promise<ByteSource[]> {
    await storedTensors(this.tensors);
    const read = [...this.tensors.values()];
    this.inputs = await openInputs(read);
    for (const [{ name }, operands] of this.inputs) for (const tensor of operands) read.push({ name, tensor });
    this.checks = chooseChecks(read, this.#checkShare, this.#sharedChecks);
    const bytes = new Set(bytesReadBy(this.#plan.filter((it) => it.deferredPieces > 0 && !this.#segments.has(it))));
    for (const { tensor } of read) for (const file of filesOf(tensor)) bytes.add(file);
    return [...bytes];
  }

  /** Each must be compiled before the next is asked for. `awaited` takes the checks that other batches may complete. */
  async *stretchesOf(file: PlannedFile, awaited?: CrcCheck[]): AsyncGenerator<Stretch> {
    const segments = this.#segments.get(file) ?? file.segments;
    for (let start = 0; start < segments.length; ) {
      const stretch = await this.#openStretch(segments, start, awaited);
      start += stretch.segments.length;
      yield stretch;
      // Scattered reads claim nothing, which leaves their sources to be read again at the end of the job.
      for (const [source, check] of stretch.checks) {
        if (check.isClaimed) continue;
        this.checks.set(source, check);
        awaited?.push(check);
      }
    }
  }

  async #openStretch(segments: readonly Segment[], start: number, awaited?: CrcCheck[]): Promise<Stretch> {
    const tensors = new Map<Tensor, Slot>();
    let end = start;
    for (let pieces = 0; end < segments.length && pieces < this.#piecesPerStretch; end++) {
      const segment = segments[end];
      if (!isSlot(segment)) continue;
      const { name, tensor } = segment;
      const opened = this.tensors.get(tensor);
      if (opened && awaited) this.#addChecksOf(opened.tensor, awaited);
      if (opened) continue;
      tensors.set(tensor, { name, tensor: new Tensor(tensor.dtype, tensor.shape, freshPieces(tensor)) });
      pieces += tensor.deferred?.count ?? 0;
    }
    await storedTensors(tensors);
    return { segments: segments.slice(start, end), tensors, checks: chooseChecks(tensors.values(), this.#checkShare) };
  }

  #addChecksOf({ pieces }: Tensor, found: CrcCheck[]): void {
    for (const { source } of pieces) {
      const check = this.checks.get(rootOf(source) as StoredSource);
      if (check) found.push(check);
    }
  }
}
