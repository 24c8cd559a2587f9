// Training state as torch's `get_state_dict` names it, so that `dcp.load` and `set_state_dict` resume from it.
import { numberOf, type PyDict, type PyValue } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { AliasMap } from "./aliases.ts";
import { type Entry, entryAt } from "./entry.ts";
import { type Parameter, parametersOf } from "./optimizer.ts";
import type { Report } from "./report.ts";
import { scalarTensor } from "./scalars.ts";
import type { OptimizerSettings, Snapshot } from "./snapshot.ts";

/** Each parameter's state, such as `exp_avg`, by the parameter's name. */
export type OptimizerState = ReadonlyMap<string, ReadonlyMap<string, PyValue>>;

/** `dcp.load` fails on any option that torch's Adam has and the checkpoint lacks, and fused Adams lack these. */
const ADAM_DEFAULTS: Record<string, PyValue> = {
  amsgrad: false,
  maximize: false,
  foreach: null,
  capturable: false,
  differentiable: false,
  fused: null,
};

export function weightEntry(parameter: string, value: PyValue): Entry {
  return entryAt(["model", parameter], value, { kind: "weight", parameter });
}

export function stateEntry(parameter: string, state: string, value: PyValue): Entry {
  return entryAt(["optimizer", "state", parameter, state], value, { kind: "optimizer", parameter, state });
}

/** `optimizer.state.P.*`, with a step for each parameter, and `optimizer.param_groups`, with the parameters' names. */
export function optimizerEntries(states: OptimizerState, { step, groups }: OptimizerSettings): Entry[] {
  const entries: Entry[] = [];
  for (const [parameter, stored] of states) {
    const values = new Map(stored);
    const count = values.has("step") ? numberOf(values.get("step")) : step;
    if (count !== undefined) values.set("step", scalarTensor(count));
    for (const [state, value] of values) entries.push(stateEntry(parameter, state, value));
  }
  for (const [index, { parameters, options }] of groups.entries()) {
    const isAdam =
      options.has("betas") && states.get(parameters.find((name) => states.has(name)) ?? "")?.has("exp_avg_sq");
    const group: PyDict = new Map([...(isAdam ? withAdamDefaults(options) : options), ["params", [...parameters]]]);
    for (const [option, value] of group)
      entries.push(entryAt(["optimizer", "param_groups", index, String(option)], value, { kind: "optimizer" }));
  }
  return entries;
}

/** An Adam that is not torch's own decouples weight decay, unless its reader says otherwise. */
function withAdamDefaults(options: PyDict): PyDict {
  const defaults = { ...ADAM_DEFAULTS, ...(options.has("maximize") ? {} : { decoupled_weight_decay: true }) };
  return new Map([...options, ...Object.entries(defaults).filter(([option]) => !options.has(option))]);
}

/**
 * Restates any snapshot by its roles: masters become the weights, and tied weights keep one optimizer state, under
 * their first name. Entries that belong to neither model nor optimizer stay as they are.
 */
export function resumable(snapshot: Snapshot, settings: OptimizerSettings, report: Report): Snapshot {
  const parameters = parametersOf(snapshot);
  const entries: Entry[] = [];
  const states = new Map<string, Map<string, PyValue>>();
  const owners = new Map<string, string>();
  for (const tied of tiesOf(parameters)) {
    const [owner] = tied[0];
    const trained = tied.find(([, { state }]) => state.size > 0)?.[1] ?? tied[0][1];
    if (trained.state.size > 0)
      states.set(owner, new Map(Array.from(trained.state, ([key, { value }]) => [key, value])));
    for (const [name, parameter] of tied) {
      entries.push(weightEntry(name, trained.weight.value));
      owners.set(name, owner);
      if (parameter.rounded) report.omit(parameter.rounded, "its float32 master is the weight");
      if (parameter === trained) continue;
      for (const entry of [parameter.weight, ...parameter.state.values()])
        if (entry.value !== trained.weight.value) report.omit(entry, `tied to ${trained.weight.name}`);
    }
  }
  if (settings.step === undefined && [...states.values()].some((state) => state.has("exp_avg") && !state.has("step")))
    throw new RestitchError("damaged", "it does not record the optimizer's step", { file: snapshot.origin });

  const ownersOf = (names: readonly string[]): string[] => [
    ...new Set(names.flatMap((name) => owners.get(name) ?? [])),
  ];
  const groups = settings.groups.map(({ parameters: names, options }) => ({ parameters: ownersOf(names), options }));
  const optimizer = { ...settings, groups };
  const others = report.keep(
    snapshot.entries.filter(({ role }) => role?.kind !== "weight" && !(role?.kind === "optimizer" && role.state)),
    ({ role }) => role?.kind === "optimizer" && "restated as torch's optimizer has it, or not part of that",
  );
  const restated = [...entries, ...optimizerEntries(states, optimizer), ...others];
  return { ...snapshot, entries: restated, tree: undefined, optimizer };
}

/** Groups the parameters whose tensors in the model are the very same stored elements. */
function tiesOf(parameters: ReadonlyMap<string, Parameter>): [string, Parameter][][] {
  const ties: [string, Parameter][][] = [];
  const groups = new AliasMap<[string, Parameter][]>();
  for (const named of parameters) {
    const { value } = named[1].rounded ?? named[1].weight;
    if (!groups.get(value)?.push(named)) ties.push(groups.add(value, [named]));
  }
  return ties;
}
