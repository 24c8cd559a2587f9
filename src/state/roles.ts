// Roles for state that does not declare them, from the names that PyTorch and its trainers use.
import { type Entry, isTensorEntry, nameOf, type Role } from "./entry.ts";

const OPTIMIZER_KEY = /^(\w+_)?(optim|optimi[sz]er)s?(_\w+|\d+)?$|^opt(_state(_dict)?)?$/i;
const MOMENT =
  /\.(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_avg_sq_row|exp_avg_sq_col|momentum_buffer|square_avg|exp_inf)$/;
const MODEL_KEY = /^(model|module|net|network|weights|params|(model_?)?state_?dict|model_state)$/i;

/** The dotted prefixes under which optimizers lie: beside `param_groups`, or above a moment. */
function optimizerPrefixes(entries: readonly Entry[]): string[] {
  const prefixes = new Set<string>();
  for (const { name } of entries) {
    const found =
      /^((?:.*?\.)??)param_groups\./.exec(name) ?? (MOMENT.test(name) ? /^((?:.*?\.)??)state\./.exec(name) : null);
    if (found) prefixes.add(found[1]);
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

/** The containers that hold models, as prefixes of names; `""` if the tensors are the model as they stand. */
function modelPrefixes(tensors: readonly Entry[], parameters: readonly string[]): string[] {
  const named = new Map<string, Set<string>>();
  for (const { path } of tensors) {
    const depth = path.findIndex((step) => typeof step === "string" && MODEL_KEY.test(step));
    if (depth < 0 || depth === path.length - 1) continue;
    const container = nameOf(path.slice(0, depth + 1));
    named.set(container, (named.get(container) ?? new Set()).add(nameOf(path.slice(0, -1))));
  }
  // Where the tensors of a container all lie deeper in one dict, that dict is the model's state.
  if (named.size > 0)
    return Array.from(named, ([container, parents]) => `${parents.size === 1 ? [...parents][0] : container}.`);
  const parents = new Set(tensors.map(({ path }) => (path.length > 1 ? `${nameOf(path.slice(0, -1))}.` : "")));
  if (parents.size !== 1 || !parents.has("")) return [...parents];

  // Flat names record no nesting, but an optimizer's parameter names show where the model's own begin.
  const names = new Set(tensors.map(({ name }) => name));
  const candidates = tensors
    .filter(({ name }) => name.endsWith(`.${parameters[0]}`))
    .map(({ name }) => name.slice(0, -parameters[0].length));
  const proven = ["", ...candidates].find((prefix) => parameters.every((parameter) => names.has(prefix + parameter)));
  return [proven ?? ""];
}

/** Gives a role to each entry that has none. */
export function withRoles(entries: readonly Entry[]): Entry[] {
  if (entries.every(({ role }) => role)) return [...entries];
  const prefixes = optimizerPrefixes(entries);
  const roles = entries.map((entry) => entry.role ?? optimizerRole(entry, prefixes));
  const parameters = roles.flatMap((role) => (role?.kind === "optimizer" && role.parameter ? [role.parameter] : []));
  const models = modelPrefixes(
    entries.filter((entry, index) => !roles[index] && isTensorEntry(entry)),
    parameters,
  ).sort((a, b) => b.length - a.length);
  const roleOf = (entry: Entry): Role => {
    const prefix = isTensorEntry(entry) ? models.find((each) => entry.name.startsWith(each)) : undefined;
    return prefix === undefined ? { kind: "other" } : { kind: "weight", parameter: entry.name.slice(prefix.length) };
  };
  return entries.map((entry, index) => ({ ...entry, role: roles[index] ?? roleOf(entry) }));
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
