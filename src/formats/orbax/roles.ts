// Roles, by the names that Flax and optax use. optax repeats the parameters' tree under each kind of state.
import { type Entry, isTensorEntry, nameOf, type Role, withRole } from "../../state/entry.ts";

const OPTIMIZER_KEY = /^(opt_?state|optimizer(_state)?)s?$/;
const AVERAGE = /(^|[._])ema[._]/;
const TORCH_NAMES = new Map<unknown, string>([
  ["mu", "exp_avg"],
  ["nu", "exp_avg_sq"],
  ["nu_max", "max_exp_avg_sq"],
  ["trace", "momentum_buffer"],
]);

function optimizerRole(entry: Entry, names: ReadonlySet<string>): Role | undefined {
  const { path } = entry;
  const start = path.findIndex((step) => typeof step === "string" && OPTIMIZER_KEY.test(step));
  // Under any other name, Adam's state shows by the count beside its moments.
  const isState = (depth: number): boolean =>
    (start >= 0 && depth > start) || names.has(nameOf([...path.slice(0, depth), "count"]));
  const depth = path.findIndex((step, at) => TORCH_NAMES.has(step) && isState(at));
  if (depth < 0) return start < 0 ? undefined : { kind: "optimizer" };
  if (!isTensorEntry(entry) || depth === path.length - 1) return { kind: "optimizer" };
  return { kind: "optimizer", parameter: nameOf(path.slice(depth + 1)), state: TORCH_NAMES.get(path[depth]) };
}

/** The prefix of the weights' names: where the optimizer's parameters are, or else Flax's `params`. */
function modelPrefix(tensors: readonly Entry[], parameters: readonly string[], itemDepth: number): string | undefined {
  const names = new Set(tensors.map(({ name }) => name));
  const proven = tensors
    .filter(({ name }) => parameters.length > 0 && `.${name}`.endsWith(`.${parameters[0]}`))
    .map(({ name }) => name.slice(0, -parameters[0].length))
    .filter((prefix) => parameters.every((parameter) => names.has(prefix + parameter)));
  const named = tensors.flatMap(({ path }) => {
    const depth = path.slice(0, -1).indexOf("params");
    return depth < 0 || depth > itemDepth ? [] : `${nameOf(path.slice(0, depth + 1))}.`;
  });
  const trained = [...proven.filter((prefix) => named.includes(prefix)), ...proven, ...named];
  return trained.find((prefix) => !AVERAGE.test(prefix));
}

/** A step counter, or a random key. */
function isCounter({ value }: Entry & { value: { dtype: string; shape: readonly number[] } }): boolean {
  return value.dtype === "uint32" || (value.shape.length === 0 && value.dtype.includes("int"));
}

/** `itemDepth` is 1 where paths begin with an item's name, and otherwise 0. */
export function withFlaxRoles(entries: readonly Entry[], itemDepth: number): Entry[] {
  const names = new Set(entries.map(({ name }) => name));
  const roles = entries.map((entry) => optimizerRole(entry, names));
  const parameters = roles.flatMap((role) => (role?.kind === "optimizer" && role.parameter) || []);
  const tensors = entries.filter((_, index) => !roles[index]).filter(isTensorEntry);
  const found = modelPrefix(tensors, parameters, itemDepth);
  const items = new Set(tensors.map(({ path }) => path[0]));
  const prefix = found ?? (itemDepth > 0 && items.size === 1 ? `${[...items][0]}.` : "");
  // Flax keeps a model's buffers beside its parameters.
  const outer = prefix.replace(/params\.$/, "");
  const roleOf = (entry: Entry): Role => {
    const { name } = entry;
    if (!isTensorEntry(entry) || (!found && isCounter(entry))) return { kind: "other" };
    if (name.startsWith(prefix)) return { kind: "weight", parameter: name.slice(prefix.length) };
    const isBuffer = name.startsWith(`${outer}batch_stats.`);
    return isBuffer ? { kind: "weight", parameter: name.slice(outer.length) } : { kind: "other" };
  };
  return entries.map((entry, index) => withRole(entry, roles[index] ?? roleOf(entry)));
}
