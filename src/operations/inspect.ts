import type { PyValue } from "../encodings/pickle/values.ts";
import { hashTensors, type ReadOptions } from "../engine/read.ts";
import { assertChecksPass, checksOf } from "../state/checks.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "../state/entry.ts";
import { matching } from "../state/patterns.ts";
import { keyName, namedValuesOf } from "../state/plain.ts";
import { isWeight } from "../state/roles.ts";
import { readScalars } from "../state/scalars.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { assertCovered } from "../tensor/cover.ts";
import { rootOf } from "../tensor/source.ts";
import { piecesIn, type Tensor } from "../tensor/tensor.ts";
import { countParameters } from "./parameter-count.ts";

export interface StoredShard {
  readonly offset: readonly number[];
  readonly size: readonly number[];
  /** Its path inside the checkpoint. */
  readonly file: string | undefined;
}

export interface Inspection {
  readonly snapshot: Snapshot;
  readonly step: number | "release" | undefined;
  /** The number of elements in the weights, with tied ones counted once. */
  readonly parameters: number;
  readonly tensors: readonly (TensorEntry & { sha256?: string })[];
  /** With dicts and Namespaces opened out into their entries. */
  readonly objects: readonly Entry[];
}

const STEP_NAME = /^(?:[^.]+\.)?(step|global_steps?|iteration|iter_num|train_step)$/;

/** Describes what matches `patterns`, or everything. Damage that the index shows is an error. */
export async function inspect(
  snapshot: Snapshot,
  patterns: readonly string[],
  { hash = false, ...options }: ReadOptions & { hash?: boolean },
): Promise<Inspection> {
  const { origin } = snapshot;
  const reading = { ...options, origin };
  const all = snapshot.entries.flatMap((entry) => openedOut(entry, new Set()));
  const entries = patterns.length > 0 ? matching(all, patterns, origin) : all;
  const tensors = entries.filter(isTensorEntry);
  for (const { name, value } of tensors) assertCovered(value, name, origin);
  for (const { damage } of entries) if (damage) throw damage;

  const slots = tensors.map(({ name, value }) => ({ name, tensor: value }));
  if (hash) await assertChecksPass(checksOf(snapshot.checks, entries), reading);
  const hashes = hash ? await hashTensors(slots, reading) : [];
  return {
    snapshot,
    step: snapshot.iteration ?? (await findStep(all)),
    parameters: await countParameters(tensors.filter(isWeight), snapshot, { ...reading, onProgress: undefined }),
    tensors: tensors.map((entry, index) => ({ sha256: hashes[index], ...entry })),
    objects: entries.filter((entry) => !isTensorEntry(entry)),
  };
}

function openedOut(entry: Entry, seen: Set<PyValue>): Entry[] {
  const fields = namedValuesOf(entry.value);
  if (!fields?.size || seen.has(entry.value) || seen.size > 200 || [...fields.values()].includes(entry.value))
    return [entry];
  seen.add(entry.value);
  const prefix = entry.name === "" ? "" : `${entry.name}.`;
  return [...fields].flatMap(([key, value]) => openedOut({ ...entry, name: prefix + keyName(key), value }, seen));
}

/** The trainer's own count, else the optimizer's. */
async function findStep(entries: readonly Entry[]): Promise<number | undefined> {
  const counts = entries.filter(({ name }) => STEP_NAME.test(name));
  const optimizer = entries.find(({ role }) => role?.kind === "optimizer" && role.state === "step");
  for (const entry of optimizer ? [...counts, optimizer] : counts) {
    // A summary can do without its step; a job that needs this tensor will report the damage.
    const [step] = await readScalars([entry.value], entry.name).catch(() => []);
    if (Number.isInteger(step)) return step;
  }
  return undefined;
}

export function shardsOf(tensor: Tensor, origin: string): StoredShard[] {
  return piecesIn(tensor).map(({ offset, size, source }) => {
    const root = rootOf(source);
    const path = "bytes" in root ? root.bytes.name : undefined;
    const file = path?.startsWith(`${origin}/`) ? path.slice(origin.length + 1) : path?.split("/").pop();
    return { offset, size, file };
  });
}
