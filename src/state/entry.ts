import type { PyValue } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { Tensor } from "../tensor/tensor.ts";
import { repr } from "./repr.ts";

/** A dict key that is not a string. */
export interface OtherKey {
  readonly key: PyValue;
}

/** A step into nested state: a dict's string key, a list's index, or any other dict key. */
export type PathStep = string | number | OtherKey;
export type Path = readonly PathStep[];

/** What an entry is for. Jobs go by this rather than by names, which differ between frameworks. */
export type Role =
  /** The model's own tensor, buffers included. `parameter` is its name in the model. */
  | { readonly kind: "weight"; readonly parameter: string; readonly hasOptimizerState?: boolean }
  /** Optimizer state. `state` is such as `exp_avg` or `step`, and `param` for a float32 master. */
  | { readonly kind: "optimizer"; readonly parameter?: string; readonly state?: string }
  | { readonly kind: "other" };

/** A leaf of a checkpoint's state: a tensor, or any other value, which we call an object. */
export interface Entry {
  /** Usually the path, joined with dots. */
  readonly name: string;
  readonly path: Path;
  readonly value: PyValue;
  readonly role?: Role;
  /** Set on an object that could not be read. Only a job that needs it fails. */
  readonly damage?: RestitchError;
}

export interface TensorEntry extends Entry {
  readonly value: Tensor;
}

export function isTensorEntry(entry: Entry): entry is TensorEntry {
  return entry.value instanceof Tensor;
}

export function stepName(step: PathStep): string {
  return typeof step === "object" ? repr(step.key) : String(step);
}

export function nameOf(path: Path): string {
  return path.map(stepName).join(".");
}

/** `path` without the first `count` characters of its name, which may end inside a dotted key. */
export function pathWithout(path: Path, count: number): Path {
  if (count === 0) return path;
  const [name, rest] = [stepName(path[0]), path.slice(1)];
  return count > name.length && rest.length > 0
    ? pathWithout(rest, count - name.length - 1)
    : [name.slice(count), ...rest];
}

export function entryAt(path: Path, value: PyValue, role?: Role): Entry {
  return { name: nameOf(path), path, value, role };
}

/** On Node 20, a spread that is followed by a new key gives each object a hidden class of its own, which slows every use. */
export function withRole(entry: Entry, role: Role | undefined): Entry {
  return Object.assign({}, entry, { role });
}

/** A weight at the top of the state, under its name in the model. */
export function weightAt(name: string, value: Tensor): TensorEntry {
  return { name, path: [name], value, role: { kind: "weight", parameter: name } };
}

/** Flat formats key by name, and `{"a.b": x, "a": {"b": y}}` has one name twice. */
export function assertDistinctNames(entries: readonly Entry[], file?: string): void {
  const seen = new Set<string>();
  for (const { name } of entries) {
    if (seen.has(name))
      throw new RestitchError("invalid", "two different entries would have this one name", { file, tensor: name });
    seen.add(name);
  }
}
