// Roles for state that does not declare them, from the names that PyTorch and its trainers use.
import { isFloat } from "../tensor/dtype.ts";
import { type Entry, isTensorEntry, nameOf, type Role, type TensorEntry, withRole } from "./entry.ts";

const OPTIMIZER_KEY = /^(\w+_)?(optim|optimi[sz]er)s?(_\w+|\d+)?$|^opt(_state(_dict)?)?$/i;
const MOMENT =
  /\.(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_avg_sq_row|exp_avg_sq_col|momentum_buffer|square_avg|exp_inf)$/;
const MODEL_KEY = /^(model|module|net|network|weights|params|(model_?)?state_?dict|model_state)$/i;
const AVERAGE = /(^|[._])(ema|swa|averaged?)[._]/i;

/** The dotted prefixes under which optimizers lie: beside `param_groups`, or above a moment. */
function optimizerPrefixes(entries: readonly Entry[]): string[] {
  const prefixes = new Set(entries.flatMap(({ name }) => /^((?:.*?\.)??)param_groups(?:\.|$)/.exec(name)?.[1] ?? []));
  for (const { name } of entries) {
    if (!MOMENT.test(name) || [...prefixes].some((prefix) => name.startsWith(`${prefix}state.`))) continue;
    // A trainer may keep everything under a `state` of its own, above the optimizer.
    const keys = name.split(".");
    const depth = keys.indexOf("state", keys.findIndex((key) => OPTIMIZER_KEY.test(key)) + 1);
    if (depth >= 0) prefixes.add([...keys.slice(0, depth), ""].join("."));
  }
  return [...prefixes];
}

function optimizerRole({ name, path }: Entry, prefixes: readonly string[]): Role | undefined {
  for (const prefix of prefixes) {
    if (name.startsWith(`${prefix}param_groups.`)) return { kind: "optimizer" };
    if (!name.startsWith(`${prefix}state.`)) continue;
    const dot = name.lastIndexOf(".");
    return { kind: "optimizer", parameter: name.slice(`${prefix}state.`.length, dot), state: name.slice(dot + 1) };
  }
  // The last step of a nested path is a parameter's own name, in which "optimizer" would mean something else.
  const containers = path.length > 1 ? nameOf(path.slice(0, -1)).split(".") : name.split(".").slice(0, 1);
  const inside =
    containers.some((key) => OPTIMIZER_KEY.test(key)) && (path.length > 1 || /^optim(izers?)?\./.test(name));
  return inside || MOMENT.test(name) ? { kind: "optimizer" } : undefined;
}

/** Counters, losses and the states of random generators are tensors too, but no model is made of them alone. */
function couldBeParameter({ value: { dtype, shape } }: TensorEntry): boolean {
  return shape.length > (isFloat(dtype) ? 0 : 1);
}

function parentOf({ path }: Entry): string {
  return path.length > 1 ? `${nameOf(path.slice(0, -1))}.` : "";
}

/** The containers that hold models, as prefixes of names; `""` if the tensors at the top are the model as they stand. */
function modelPrefixes(tensors: readonly TensorEntry[], parameters: readonly string[]): string[] {
  const likely = tensors.some(couldBeParameter) ? tensors.filter(couldBeParameter) : tensors;
  const named = namedContainers(tensors).filter(
    (prefix) => !AVERAGE.test(prefix) && likely.some(({ name }) => name.startsWith(prefix)),
  );
  if (named.length > 0) return named;
  const parents = [...new Set(likely.map(parentOf))];
  return parents.length === 1 && parents[0] === "" ? flatPrefixes(tensors, likely, parameters) : parents;
}

function namedContainers(tensors: readonly Entry[]): string[] {
  const named = new Map<string, Set<string>>();
  for (const entry of tensors) {
    const depth = entry.path.findIndex((step) => typeof step === "string" && MODEL_KEY.test(step));
    if (depth < 0 || depth === entry.path.length - 1) continue;
    const container = `${nameOf(entry.path.slice(0, depth + 1))}.`;
    named.set(container, (named.get(container) ?? new Set()).add(parentOf(entry)));
  }
  // Where the tensors of a container all lie deeper in one dict, that dict is the model's state.
  return Array.from(named, ([container, parents]) => (parents.size === 1 ? [...parents][0] : container));
}

/** Flat names record no nesting, but an optimizer's parameter names show where the model's own begin. */
function flatPrefixes(tensors: readonly Entry[], likely: readonly Entry[], parameters: readonly string[]): string[] {
  const names = new Set(tensors.map(({ name }) => name));
  const candidates = tensors
    .filter(({ name }) => name.endsWith(`.${parameters[0]}`))
    .map(({ name }) => name.slice(0, -parameters[0].length));
  const holdsAll = (prefix: string): boolean => parameters.every((parameter) => names.has(prefix + parameter));
  const proven = parameters.length > 0 ? ["", ...candidates].filter(holdsAll) : [];
  if (proven.includes("")) return [""];
  const trained = proven.filter((prefix) => !AVERAGE.test(prefix));
  if (proven.length > 0) return trained.length > 0 ? trained : proven;
  // No module can have a part called `state_dict`, so that is always a container.
  const container = /^(model_)?state_dict\./.exec(likely[0].name)?.[0] ?? "";
  return [likely.every(({ name }) => name.startsWith(container)) ? container : ""];
}

/** Gives a role to each entry that has none. */
export function withRoles(entries: readonly Entry[]): Entry[] {
  if (entries.every(({ role }) => role)) return [...entries];
  const prefixes = optimizerPrefixes(entries);
  const roles = entries.map((entry) => entry.role ?? optimizerRole(entry, prefixes));
  const parameters = roles.flatMap((role) => (role?.kind === "optimizer" && role.parameter ? [role.parameter] : []));
  const models = modelPrefixes(entries.filter((_, index) => !roles[index]).filter(isTensorEntry), parameters).sort(
    (a, b) => b.length - a.length,
  );
  const roleOf = (entry: Entry): Role => {
    const holds = (each: string): boolean => (each === "" ? entry.path.length <= 1 : entry.name.startsWith(each));
    const prefix = isTensorEntry(entry) ? models.find(holds) : undefined;
    return prefix === undefined ? { kind: "other" } : { kind: "weight", parameter: entry.name.slice(prefix.length) };
  };
  return entries.map((entry, index) => withRole(entry, roles[index] ?? roleOf(entry)));
}

export function isWeight(entry: Entry): boolean {
  return entry.role?.kind === "weight";
}

/** A weight's name in its model. */
export function parameterOf({ name, role }: Entry): string {
  return role?.kind === "weight" ? role.parameter : name;
}

export function reasonNotWeight(entry: Entry): string {
  return entry.role?.kind === "optimizer" ? "optimizer state" : "not a weight of the model";
}
