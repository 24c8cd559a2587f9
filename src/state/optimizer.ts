// An optimizer as another framework needs it: state by parameter, and the settings of each group.

import { getOrInsert } from "../collections.ts";
import { itemsOf, type PyDict, type PyValue } from "../encodings/pickle/values.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "./entry.ts";
import { repr } from "./repr.ts";
import { readScalars } from "./scalars.ts";
import type { OptimizerSettings, Snapshot } from "./snapshot.ts";

/** The `state` of a master weight's role. */
export const MASTER = "param";

/** A weight of the model, with all that the optimizer keeps for it. */
export interface Parameter {
  /** The master if there is one, and otherwise the model's own tensor. */
  readonly weight: TensorEntry;
  /** The model's own tensor, where a master takes its place. */
  readonly rounded?: TensorEntry;
  /** By such names as `exp_avg` and `step`. Empty for a buffer, a frozen parameter or the alias of a tied one. */
  readonly state: ReadonlyMap<string, Entry>;
}

/** Gathers entries by their roles, in the order of the model's weights. */
export function parametersOf({ entries, origin }: Snapshot): Map<string, Parameter> {
  const weights = new Map<string, TensorEntry>();
  const states = new Map<string, Map<string, Entry>>();
  const add = <T extends Entry>(into: Map<string, T>, key: string, entry: T): void => {
    const other = into.get(key);
    if (other) {
      const reason = `it and ${JSON.stringify(other.name)} belong to different models or optimizers`;
      const hint = `Choose with ${option("exclude")}`;
      throw new RestitchError("invalid", reason, { file: origin, tensor: entry.name, hint });
    }
    into.set(key, entry);
  };
  for (const entry of entries) {
    const { role } = entry;
    if (role?.kind === "weight" && isTensorEntry(entry)) add(weights, role.parameter, entry);
    if (role?.kind !== "optimizer" || role.parameter === undefined || role.state === undefined) continue;
    const state = getOrInsert(states, role.parameter, () => new Map());
    add(state, role.state, entry);
  }

  const parameters = new Map<string, Parameter>();
  for (const name of new Set([...weights.keys(), ...states.keys()])) {
    const state = states.get(name) ?? new Map<string, Entry>();
    const stored = state.get(MASTER);
    const master = stored && isTensorEntry(stored) ? stored : undefined;
    const weight = master ?? weights.get(name);
    if (!weight) {
      throw new RestitchError("invalid", `it is optimizer state of ${JSON.stringify(name)}, which names no weight`, {
        file: origin,
        tensor: [...state.values()][0].name,
        hint: "Save the optimizer by parameter name, with torch's get_state_dict, and keep its weights in the selection",
      });
    }
    if (master) state.delete(MASTER);
    parameters.set(name, { weight, rounded: master && weights.get(name), state });
  }
  return parameters;
}

/** A group of torch's `param_groups`, less its list of parameters. */
export function groupOptions(group: PyDict): PyDict {
  return new Map([...group].filter(([key]) => key !== "params" && key !== "param_names"));
}

/** The step that all of `steps` share, if they share one. */
export async function commonStep(steps: readonly PyValue[], reading?: ReadOptions): Promise<number | undefined> {
  const distinct = new Set(await readScalars(steps, "step", reading));
  return distinct.size === 1 ? [...distinct][0] : undefined;
}

const GROUP_OPTION = /(?:^|\.)param_groups\.(.+)\.([^.]+)$/;

/** The settings that the reader declared, or else those of a torch optimizer that was saved by parameter name. */
export async function readOptimizerSettings(
  { entries, optimizer }: Snapshot,
  reading?: ReadOptions,
): Promise<OptimizerSettings | undefined> {
  if (optimizer) return optimizer;
  const stored = new Map<string, PyDict>();
  const steps: PyValue[] = [];
  for (const { name, value, role, damage } of entries) {
    if (role?.kind !== "optimizer") continue;
    if (damage) throw damage;
    if (role.state === "step") steps.push(value);
    const [, group, key] = (role.parameter === undefined && GROUP_OPTION.exec(name)) || [];
    if (group !== undefined) stored.set(group, (stored.get(group) ?? new Map()).set(key, value));
  }
  if (stored.size === 0) return undefined;

  // A DCP lists its entries in no fixed order.
  const isNumbered = [...stored.keys()].every((key) => /^\d+$/.test(key));
  const groups = isNumbered
    ? [...stored].sort(([a], [b]) => Number(a) - Number(b)).map(([, group]) => numberedGroup(group))
    : regroup(stored);
  const groupSteps = groups.flatMap(({ options }) => (options.has("step") ? [options.get("step") as PyValue] : []));
  return { step: await commonStep(steps.length > 0 ? steps : groupSteps, reading), groups };
}

type Group = OptimizerSettings["groups"][number];

function numberedGroup(group: PyDict): Group {
  const names = itemsOf(group.get("params")) ?? [];
  return { parameters: names.map(String), options: groupOptions(group) };
}

/** With `flatten_optimizer_state_dict`, each parameter has a copy of its group's options. */
function regroup(byParameter: ReadonlyMap<string, PyDict>): Group[] {
  const groups = new Map<string, { parameters: string[]; options: PyDict }>();
  for (const [parameter, stored] of byParameter) {
    const options = groupOptions(stored);
    const key = String(Array.from(options, ([name, value]) => `${name}=${repr(value)}`).sort());
    getOrInsert(groups, key, () => ({ parameters: [], options })).parameters.push(parameter);
  }
  return [...groups.values()];
}
