// Finds, for each name that a job wants, the stored value that it means.
import { getOrInsert } from "../../collections.ts";
import { entriesOf, type PyValue } from "../../encodings/pickle/values.ts";
import type { RestitchError } from "../../errors.ts";
import { checksOf, type ValueCheck } from "../../state/checks.ts";
import { type Entry, isTensorEntry, pathWithout, type Role } from "../../state/entry.ts";
import { MASTER } from "../../state/optimizer.ts";
import { optimizerEntries } from "../../state/resumable.ts";
import { isWeight } from "../../state/roles.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten, nest } from "../../state/tree.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { formatType, Problems, type TensorType } from "../holdings.ts";
import type { StoredEntry } from "../state/remote.ts";
import { type Offered, weightsFor } from "./published.ts";

/** A tensor of some type, or a plain value. An empty object is `optional`: it takes whatever values lie below it. */
export type WantedKind = TensorType | "value" | "optional";
export type Wanted = ReadonlyMap<string, WantedKind>;

export interface Found {
  readonly value: PyValue;
  readonly role?: Role;
  readonly damage?: RestitchError;
}

export interface Match {
  readonly found: Map<string, Found>;
  readonly missing: string[];
  readonly unused: Entry[];
  /** What must hold before the values found can be trusted. */
  readonly checks: ValueCheck[];
}

const ADAPTER = /(^|\.)lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.|$)/;
const withoutBaseLayer = (name: string): string => name.replace(/\.base_layer(?=\.)/g, "");

/** Throws unless every value that is found fits, and, if `strict`, every one is found. */
export async function match(
  wanted: Wanted,
  snapshot: Snapshot,
  { strict = true, cast = false }: { strict?: boolean; cast?: boolean },
): Promise<Match> {
  const stored = snapshot.entries.flatMap(entered);
  const catalog = await catalogOf(snapshot, stored, wanted);
  const respelt = new Map(
    [...catalog].filter(([name]) => !wanted.has(name)).map(([n, it]) => [withoutBaseLayer(n), it]),
  );
  // A plain checkpoint starts a LoRA run: it has no adapters, and its optimizer belongs to another set of parameters.
  const startsLora = [...wanted.keys()].some((it) => ADAPTER.test(it)) && !stored.some((it) => ADAPTER.test(it.name));
  const isExcused = (name: string): boolean => startsLora && (ADAPTER.test(name) || name.startsWith("optimizer."));

  const problems = new Problems();
  const result = { found: new Map<string, Found>(), missing: [] as string[] };
  const used = new Set<string>();
  const below = valuesBelow(stored, wanted);
  for (const [name, type] of wanted) {
    const entry = isExcused(name) ? undefined : (catalog.get(name) ?? respelt.get(withoutBaseLayer(name)));
    const inner = entry || isExcused(name) ? undefined : below.get(name);
    if (entry) {
      for (const part of entry.parts ?? [entry.name]) used.add(part);
      checkKind(name, entry, type, cast, problems);
      result.found.set(name, entry);
    } else if (inner?.some(isTensorEntry)) {
      // Every rank would get them unsharded. And skipping them would resume an optimizer without its moments.
      result.missing.push(name);
      const reason = `the checkpoint has tensors here, such as ${inner.find(isTensorEntry)?.name}`;
      if (strict) problems.add(name, reason, "invalid", "Allocate them before the load");
    } else if (inner) {
      for (const each of inner) used.add(each.name);
      const value = nest(inner.map((each) => ({ ...each, path: pathWithout(each.path, name.length + 1) })));
      result.found.set(name, { value, damage: inner.find(({ damage }) => damage)?.damage });
    } else if (type !== "optional") {
      result.missing.push(name);
      if (strict && !isExcused(name)) problems.addMissing(name);
    }
  }
  problems.throwIfAny(snapshot.origin);
  // An optimizer's step may come from a counter that lies elsewhere.
  const takesOptimizer = stored.some(({ name, role }) => used.has(name) && role?.kind === "optimizer");
  const trusted = stored.filter(({ name, role }) => used.has(name) || (takesOptimizer && role?.kind === "other"));
  const unused = stored.filter(({ name }) => !used.has(name));
  return { ...result, unused, checks: checksOf(snapshot.checks, trusted) };
}

/** The entries of the checkpoint's optimizers, under the names that torch gives them. Masters are the model's. */
export async function storedOptimizers(snapshot: Snapshot): Promise<StoredEntry[]> {
  const catalog = await catalogOf(snapshot, snapshot.entries.flatMap(entered), new Map());
  return [...catalog].flatMap(([name, { value }]): StoredEntry[] => {
    if (!/\.(state|param_groups)\./.test(name) || name.endsWith(`.${MASTER}`)) return [];
    return [value instanceof Tensor ? { name, dtype: value.dtype, shape: value.shape } : { name }];
  });
}

function checkKind(
  name: string,
  { value, damage }: Entry,
  type: TensorType | string,
  cast: boolean,
  problems: Problems,
): void {
  if (damage) return;
  if (typeof type === "string") {
    if (!(value instanceof Tensor) || value.count === 1) return;
    problems.add(name, `the source has ${formatType(value)}, and the state a plain value`);
  } else if (value instanceof Tensor) {
    problems.fits(name, value, type, cast);
  } else {
    problems.add(name, `the source has a plain value, and the state wants ${formatType(type)}`);
  }
}

/** Some writers store a whole dict as one object. */
export function entered(entry: Entry): Entry[] {
  return entriesOf(entry.value)?.size ? flatten(entry.value, [entry.name]) : [entry];
}

/** Entries by their own names, and by those that a job would give them where the format names them otherwise. */
export async function catalogOf(snapshot: Snapshot, stored: Entry[], wanted: Wanted): Promise<Map<string, Offered>> {
  const catalog = new Map<string, Offered>(stored.map((entry) => [entry.name, entry]));
  const offer = (name: string, entry: Entry): unknown => catalog.has(name) || catalog.set(name, entry);

  const weights = stored.filter(isWeight);
  const isNested = weights.some(({ path }) => path.length > 1 && path[0] === "model");
  const asked = [...wanted.keys()].filter((name) => name.startsWith("model."));
  const isExact = asked.every((name) => catalog.has(name)) && snapshot.naming !== "hf";
  if (weights.length > 0 && asked.length > 0 && !isNested && !isExact) {
    const inModel = asked.map((name) => name.slice("model.".length));
    for (const [name, entry] of await weightsFor(snapshot, inModel)) catalog.set(`model.${name}`, entry);
  }

  const states = optimizerStates(stored);
  for (const [parameter, state] of states) {
    for (const [key, entry] of state) offer(`optimizer.state.${parameter}.${key}`, entry);
    // A job that trains in the master's precision wants the master, and not its rounded copy.
    const [name, master] = [`model.${parameter}`, state.get(MASTER)];
    const [type, weight] = [wanted.get(name), catalog.get(name)?.value];
    const suits = (value: PyValue | undefined): boolean =>
      value instanceof Tensor && typeof type === "object" && value.dtype === type.dtype;
    if (master && suits(master.value) && !suits(weight)) catalog.set(name, master);
  }
  if (snapshot.optimizer) {
    const values = (state: Map<string, Entry>): Map<string, PyValue> =>
      new Map(Array.from(state, ([key, { value }]) => [key, value]));
    const byParameter = new Map(Array.from(states, ([parameter, state]) => [parameter, values(state)]));
    for (const entry of optimizerEntries(byParameter, snapshot.optimizer)) offer(entry.name, entry);
  }
  return catalog;
}

/** Each parameter's optimizer state, by roles. With two optimizers for one name, none: it is unclear which is meant. */
function optimizerStates(stored: readonly Entry[]): Map<string, Map<string, Entry>> {
  const states = new Map<string, Map<string, Entry>>();
  for (const entry of stored) {
    const { role } = entry;
    if (role?.kind !== "optimizer" || !role.parameter || !role.state) continue;
    const state = states.get(role.parameter) ?? new Map<string, Entry>();
    if (state.has(role.state)) return new Map();
    states.set(role.parameter, state.set(role.state, entry));
  }
  return states;
}

/** For each wanted value, the stored values inside it: a list that was empty at the start may have held dicts. */
function valuesBelow(stored: readonly Entry[], wanted: Wanted): Map<string, Entry[]> {
  const below = new Map<string, Entry[]>();
  for (const entry of stored) {
    const { name } = entry;
    for (let dot = name.indexOf("."); dot >= 0; dot = name.indexOf(".", dot + 1)) {
      const outer = name.slice(0, dot);
      if (typeof wanted.get(outer) === "string") getOrInsert(below, outer, () => []).push(entry);
    }
  }
  return below;
}
