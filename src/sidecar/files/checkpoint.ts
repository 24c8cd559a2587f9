// The commands behind Python's `open`. Each open checkpoint has a sidecar of its own.
import type { PyValue } from "../../encodings/pickle/values.ts";
import { type OpenOptions, openForReading } from "../../operations/checkpoint.ts";
import { type GuardedReading, sliceAsPython } from "../../operations/lazy-tensor.ts";
import { assertChecksPass, checksOf } from "../../state/checks.ts";
import { isTensorEntry } from "../../state/entry.ts";
import { findValue } from "../../state/find.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { nest } from "../../state/tree.ts";
import type { DType } from "../../tensor/dtype.ts";
import { cast, type Tensor } from "../../tensor/tensor.ts";
import type { Call } from "../call.ts";
import { describeValue } from "./objects.ts";
import { fillWindow } from "./window.ts";

let snapshot: Snapshot;
let reading: GuardedReading;
/** The tensors that Python has been told of, which it names by their place here. */
const known: { name: string; tensor: Tensor }[] = [];
const indexes = new Map<Tensor, number>();

function introduce(name: string, tensor: Tensor): object {
  indexes.set(tensor, known.push({ name, tensor }) - 1);
  return describeTensor(name, tensor);
}

function describeTensor(name: string, tensor: Tensor): object {
  const index = indexes.get(tensor);
  if (index === undefined) return introduce(name, tensor);
  return { index, name: known[index].name, dtype: tensor.dtype, shape: tensor.shape };
}

function describe(name: string, value: PyValue): unknown {
  return describeValue(value, (tensor) => describeTensor(name, tensor));
}

export async function open(
  { path, options }: { path: string; options: OpenOptions },
  { signal }: Call,
): Promise<object> {
  ({ snapshot, reading } = await openForReading(path, { ...options, signal }));
  const { format, origin, iteration, warnings = [], entries } = snapshot;
  const tensors = entries.filter(isTensorEntry).map(({ name, value }) => introduce(name, value));
  return { format, path: origin, iteration, warnings, tensors };
}

export function objects(): unknown[] {
  return snapshot.entries.flatMap((entry) =>
    isTensorEntry(entry) || entry.damage ? [] : [[entry.name, describe(entry.name, entry.value)]],
  );
}

export function get(path: string): unknown {
  return describe(path, findValue(snapshot, path));
}

export async function state(_: unknown, { signal }: Call): Promise<unknown> {
  const { entries, tree, checks } = snapshot;
  for (const { damage } of entries) if (damage) throw damage;
  await assertChecksPass(checksOf(checks, entries), { ...reading, signal });
  return describe("a tensor in an object", nest(entries, tree));
}

interface Read {
  readonly index: number;
  readonly ranges: readonly [start: number, end: number][];
  /** The dtypes to cast it to, in turn. */
  readonly casts: readonly DType[];
}

export async function read({ window, reads }: { window: number; reads: Read[] }, call: Call): Promise<void> {
  const { signal, onProgress } = call;
  const slots = reads.map(({ index, ranges, casts }) => {
    const { name, tensor } = known[index];
    return { name, tensor: casts.reduce((it, dtype) => cast(it, dtype), sliceAsPython(tensor, ranges, name)) };
  });
  await assertChecksPass(checksOf(reading.checks, slots), { ...reading, signal });
  await fillWindow(window, slots, { ...reading, signal, onProgress, allow: ["overflow"] });
}
