import type { PyValue } from "../encodings/pickle/values.ts";
import { readInto } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import type { RuleOptions } from "../rules/rule.ts";
import { openCheckpoint } from "../runs/choose-step.ts";
import { assertChecksPass, checksOf } from "../state/checks.ts";
import { isTensorEntry } from "../state/entry.ts";
import { findValue } from "../state/find.ts";
import { toPlain } from "../state/plain.ts";
import { Report } from "../state/report.ts";
import { repr } from "../state/repr.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { tensorsIn } from "../state/tensors-only.ts";
import { nest } from "../state/tree.ts";
import { tensorData } from "../tensor/data.ts";
import { Tensor } from "../tensor/tensor.ts";
import { type GuardedReading, type LazyTensor, type ReadDataOptions, TensorHandle } from "./lazy-tensor.ts";

/** Options of {@link open}. */
export interface OpenOptions extends RuleOptions {
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Give keys as they are stored, rather than global tensors under their logical names. */
  raw?: boolean;
  /** Whether reads check stored checksums, wherever they take a whole stored item. The default is true. */
  check?: boolean;
  /** Stops the opening. */
  signal?: AbortSignal;
}

/**
 * An open checkpoint. Its objects are plain JavaScript values: a dict or a Namespace is an object, a sequence or a
 * numpy array is an array, and an instance of any other class is `{ __class__, ...attributes }`.
 */
export interface Checkpoint extends AsyncDisposable {
  /** Such as `dcp`, `torch`, `safetensors` or `hf`. */
  readonly format: string;
  /** The file or folder that was read: in a run folder, that of the step. */
  readonly path: string;
  /** Which step of a run folder it is. */
  readonly iteration: number | "release" | undefined;
  /** Every tensor, by its dotted name. */
  readonly tensors: ReadonlyMap<string, LazyTensor>;
  /** Every other value that could be read, by its dotted name. */
  readonly objects: ReadonlyMap<string, unknown>;
  /** What the user should know about how it was read. */
  readonly warnings: readonly string[];
  /** The tensor of this name. The error for a wrong name says which part of it failed. */
  tensor(name: string): LazyTensor;
  /** Whatever is at a dotted path: a tensor, an object, a part of one, or a group of them. Tensors stay lazy. */
  get(path: string): unknown;
  /** Reads the whole nested state into memory, with a {@link TensorData} for each tensor. */
  readAll(options?: ReadDataOptions): Promise<unknown>;
  /** Ends its use. `await using` calls this. */
  close(): Promise<void>;
}

/**
 * Opens a checkpoint file, a checkpoint folder or a run folder. It reads the index and no tensor data, and never
 * executes a pickle. `path` may list several folders that hold one checkpoint between them.
 *
 * @example
 * ```ts
 * await using checkpoint = await open("runs/llama");
 * const rows = await checkpoint.tensor("model.lm_head.weight").slice([0, 1024]).read();
 * ```
 */
export async function open(path: string | readonly string[], options: OpenOptions = {}): Promise<Checkpoint> {
  const { snapshot, reading } = await openForReading(path, options);
  return new OpenCheckpoint(snapshot, reading);
}

export async function openForReading(
  path: string | readonly string[],
  { iteration, raw, check = true, signal, rules, reverse }: OpenOptions,
): Promise<{ snapshot: Snapshot; reading: GuardedReading }> {
  signal?.throwIfAborted();
  let snapshot = await openCheckpoint(await locateSource(path), { iteration, raw, check });
  if (rules !== undefined || reverse) {
    const context = { report: new Report(), reading: { origin: snapshot.origin, signal } };
    snapshot = await (await import("../transforms/rewrite.ts")).applyRules(snapshot, { rules, reverse }, context);
  }
  signal?.throwIfAborted();
  const { origin, checks } = snapshot;
  return { snapshot, reading: { origin, checks, checkShare: check ? 1 : Number.POSITIVE_INFINITY } };
}

class OpenCheckpoint implements Checkpoint {
  readonly format: string;
  readonly path: string;
  readonly iteration: number | "release" | undefined;
  readonly tensors: ReadonlyMap<string, LazyTensor>;
  readonly warnings: readonly string[];
  readonly #snapshot: Snapshot;
  readonly #reading: GuardedReading;
  readonly #names: Map<PyValue, string>;
  #objects: Map<string, unknown> | undefined;

  constructor(snapshot: Snapshot, reading: GuardedReading) {
    const tensors = snapshot.entries.filter(isTensorEntry);
    this.format = snapshot.format;
    this.path = snapshot.origin;
    this.iteration = snapshot.iteration;
    this.tensors = new Map(tensors.map(({ name, value }) => [name, new TensorHandle(name, value, reading)]));
    this.warnings = snapshot.warnings ?? [];
    this.#snapshot = snapshot;
    this.#reading = reading;
    this.#names = new Map(tensors.map(({ name, value }) => [value, name]));
  }

  get objects(): ReadonlyMap<string, unknown> {
    this.#objects ??= new Map(
      this.#snapshot.entries
        .filter((entry) => !isTensorEntry(entry) && !entry.damage)
        .map(({ name, value }) => [name, this.#lazy(value, name)]),
    );
    return this.#objects;
  }

  tensor(name: string): LazyTensor {
    // The map cannot tell of two tensors with one name; the search can.
    const known = this.tensors.size === this.#names.size ? this.tensors.get(name) : undefined;
    if (known) return known;
    const value = findValue(this.#snapshot, name);
    if (value instanceof Tensor) return new TensorHandle(name, value, this.#reading);
    throw new RestitchError("invalid", `it is not a tensor, but ${repr(value, 3)}`, {
      file: this.path,
      tensor: name,
      hint: "Use get()",
    });
  }

  get(path: string): unknown {
    return this.#lazy(findValue(this.#snapshot, path), path);
  }

  async readAll({ signal, onProgress }: ReadDataOptions = {}): Promise<unknown> {
    const { entries, tree } = this.#snapshot;
    for (const { damage } of entries) if (damage) throw damage;
    await assertChecksPass(checksOf(this.#snapshot.checks, entries), { ...this.#reading, signal });
    const state = nest(entries, tree);
    const tensors = tensorsIn(state);
    const data = new Map(tensors.map((it) => [it, tensorData(it.dtype, it.shape, new ArrayBuffer(it.byteLength))]));
    const reads = Array.from(data, ([tensor, { data: into }]) => ({
      name: this.#names.get(tensor) ?? "a tensor in an object",
      tensor,
      into,
    }));
    await readInto(reads, { ...this.#reading, signal, onProgress });
    return toPlain(state, (tensor) => data.get(tensor));
  }

  /** No file is held open between reads, so there is nothing to release. */
  async close(): Promise<void> {}

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #lazy(value: PyValue, name: string): unknown {
    return toPlain(
      value,
      (tensor) => new TensorHandle(tensor === value ? name : (this.#names.get(tensor) ?? name), tensor, this.#reading),
    );
  }
}
