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
  return checkpointOf(snapshot, reading);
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

function checkpointOf(snapshot: Snapshot, reading: GuardedReading): Checkpoint {
  const { format, origin, iteration, entries, tree, warnings = [] } = snapshot;
  const stored = entries.filter(isTensorEntry);
  const tensors = new Map(stored.map(({ name, value }) => [name, new TensorHandle(name, value, reading)]));
  const names = new Map(stored.map(({ name, value }) => [value, name]));
  const lazy = (value: PyValue, name: string): unknown =>
    toPlain(
      value,
      (tensor) => new TensorHandle(tensor === value ? name : (names.get(tensor) ?? name), tensor, reading),
    );
  let objects: Map<string, unknown> | undefined;
  // No file is held open between reads, so there is nothing to release.
  const close = async (): Promise<void> => {};
  return {
    format,
    path: origin,
    iteration,
    tensors,
    warnings,
    get objects() {
      objects ??= new Map(
        entries.filter((it) => !isTensorEntry(it) && !it.damage).map((it) => [it.name, lazy(it.value, it.name)]),
      );
      return objects;
    },
    tensor(name) {
      // The map cannot tell of two tensors with one name; the search can.
      const known = tensors.size === names.size ? tensors.get(name) : undefined;
      if (known) return known;
      const value = findValue(snapshot, name);
      if (value instanceof Tensor) return new TensorHandle(name, value, reading);
      const details = { file: origin, tensor: name, hint: "Use get()" };
      throw new RestitchError("invalid", `it is not a tensor, but ${repr(value, 3)}`, details);
    },
    get: (path) => lazy(findValue(snapshot, path), path),
    async readAll({ signal, onProgress } = {}) {
      for (const { damage } of entries) if (damage) throw damage;
      await assertChecksPass(checksOf(snapshot.checks, entries), { ...reading, signal });
      const state = nest(entries, tree);
      const data = new Map(
        tensorsIn(state).map((it) => [it, tensorData(it.dtype, it.shape, new ArrayBuffer(it.byteLength))]),
      );
      const nameOf = (tensor: Tensor): string => names.get(tensor) ?? "a tensor in an object";
      const reads = Array.from(data, ([tensor, { data: into }]) => ({ name: nameOf(tensor), tensor, into }));
      await readInto(reads, { ...reading, signal, onProgress });
      return toPlain(state, (tensor) => data.get(tensor));
    },
    close,
    [Symbol.asyncDispose]: close,
  };
}
