// What a strict load may not pass over: trained weights, and members of a Map or an array that grew before the save.
import { learnedTest } from "../../checks/learned.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { option } from "../../option-names.ts";
import { AliasMap, findAliases } from "../../state/aliases.ts";
import { isTensorEntry, type TensorEntry } from "../../state/entry.ts";
import { MASTER } from "../../state/optimizer.ts";
import { isWeight, parameterOf } from "../../state/roles.ts";
import { isFloat, isNarrowFloat } from "../../tensor/dtype.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { Problems } from "../holdings.ts";
import type { Collection } from "../state/leaves.ts";
import { isReadable, type View } from "./sources.ts";

/** Matrices that a model makes for itself: attention masks, and tables of rotary embeddings. */
const DERIVED = /(bias|mask|cached?|freqs?(_\w+)?)$/;
/** The weights that models tie, and that many formats store once for each name. */
const TIED = /embed|head|wte|shared|output/;

export async function assertNothingDropped(
  view: View,
  collections: readonly Collection[],
  reading: ReadOptions,
): Promise<void> {
  const problems = new Problems();
  const lax = `pass ${option("strict", false)} to load the rest`;
  for (const { name } of await droppedWeights(view, reading)) {
    problems.add(name, "the state has no place for this trained weight", "invalid", `Add it to the model, or ${lax}`);
  }
  const names = new Set(collections.map(({ name }) => name));
  const members = new Set(collections.flatMap(({ members }) => members));
  for (const { name } of names.size > 0 ? view.unused.filter((entry) => !isWeight(entry)) : []) {
    const prefixes = name.split(".").map((_, at, keys) => keys.slice(0, at + 1).join("."));
    const depth = prefixes.slice(0, -1).findLastIndex((prefix) => names.has(prefix));
    if (depth < 0 || prefixes.slice(depth + 1).some((prefix) => members.has(prefix))) continue;
    const hint = `A Map or an array takes all stored entries if it starts empty, or lies in extraState. Or ${lax}`;
    problems.add(name, `${prefixes[depth]} had this entry when it was saved, and has none now`, "invalid", hint);
  }
  problems.throwIfAny(view.snapshot.origin);
}

async function droppedWeights({ snapshot, found, unused }: View, reading: ReadOptions): Promise<TensorEntry[]> {
  const taken = new Map<string, Tensor>();
  const replacedByMaster = new Set<string | undefined>();
  for (const [name, { role, value }] of found) {
    const isMaster = role?.kind === "optimizer" && role.state === MASTER && name.startsWith("model.");
    if (isMaster) replacedByMaster.add(role.parameter);
    if (value instanceof Tensor && (isMaster || role?.kind === "weight")) taken.set(name, value);
  }
  // A state with no weights, such as a step count alone, does not pose as the model.
  if (taken.size === 0) return [];
  const isLearned = learnedTest(snapshot.entries);
  const loaded = new AliasMap<true>();
  for (const tensor of taken.values()) loaded.add(tensor, true);
  const dropped = unused.filter(isTensorEntry).filter((entry) => {
    if (!isWeight(entry) || replacedByMaster.has(parameterOf(entry))) return false;
    return !loaded.get(entry.value) && (isLearned(entry) || isWeightMatrix(entry));
  });
  const tieable = (tensors: Iterable<[string, Tensor]>): Map<string, Tensor> =>
    new Map([...tensors].filter(([name, tensor]) => TIED.test(name) && isReadable(tensor)));
  const aliases = await findAliases(tieable(dropped.map(({ name, value }) => [name, value])), tieable(taken), reading);
  return dropped.filter(({ name }) => !aliases.has(name));
}

function isWeightMatrix({ name, value: { dtype, shape } }: TensorEntry): boolean {
  return shape.length > 1 && (isFloat(dtype) || isNarrowFloat(dtype)) && !DERIVED.test(name);
}
