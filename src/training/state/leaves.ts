// Takes a job's nested state apart into named leaves, as torch flattens a state dict.
import { RestitchError, withDetails } from "../../errors.ts";
import { nameOf, type Path } from "../../state/entry.ts";
import { setProperty } from "../../state/plain.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import type { Box } from "../../tensor/box.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { RemoteAccess, StoredEntry } from "./remote.ts";
import { asShard, isTensorValue, type Shard, tensorIn } from "./shard.ts";

/** An object that describes its own state, as a PyTorch module or optimizer does. */
export interface Stateful {
  /** Its state. A load fills the tensors in it, replaces the other values, and passes it to `loadStateDict`. */
  stateDict(): unknown;
  /** Takes over what a load has filled in. A promise is awaited. */
  loadStateDict(state: never): unknown;
}

/**
 * Nested objects, arrays and Maps of plain values, tensors, shards and {@link Stateful} objects. Three keys at the top
 * have a meaning: `model`, `optimizer` (one, or an array of several), and `extraState`, which is each rank's own.
 */
export type State = object;

/** A plain value, and the way to replace it where it stands. */
export interface Cell {
  readonly value: unknown;
  assign(value: unknown): void;
}

export interface ValueLeaf extends Cell {
  readonly name: string;
  readonly path: Path;
}

/** A box of a tensor that this rank holds. A save reads `tensor`, and a load fills `memory`, which it lies in. */
export interface LocalPart extends Box {
  readonly tensor: Tensor;
  readonly memory: MemoryRange;
}

export interface TensorLeaf extends Pick<Shard, "dtype" | "shape"> {
  readonly name: string;
  readonly path: Path;
  readonly parts: readonly LocalPart[];
  /** Set where it is known to be no buffer of a model, so that its replicas must be equal. */
  readonly mustAgree?: boolean;
}

/** A Map or an array of objects, which may have had more members when it was saved. */
export interface Collection {
  readonly name: string;
  readonly members: readonly string[];
}

export interface Leaves {
  readonly tensors: TensorLeaf[];
  readonly values: ValueLeaf[];
  readonly collections: Collection[];
  extraState?: Cell;
  /** Hands each stateful object its filled state, the innermost first. */
  readonly finishers: (() => unknown)[];
  readonly remote?: RemoteAccess;
}

/** All that saving and loading know of a state. With `only`, other keys at the top are left out. */
export type LeafReader = (only?: string, optimizers?: readonly StoredEntry[]) => Leaves | Promise<Leaves>;

/** Stands for the state of another process. In a load, `read` is told what the checkpoint's optimizers hold. */
export class RemoteState {
  readonly read: LeafReader;

  constructor(read: LeafReader) {
    this.read = read;
  }
}

export function readerOf(state: State): LeafReader {
  return state instanceof RemoteState ? state.read : (only) => leavesOf(state, only);
}

export const EXTRA_STATE = "extraState";
const MAX_DEPTH = 200;

export function isStateful(value: unknown): value is Stateful {
  return (
    typeof (value as Stateful)?.stateDict === "function" && typeof (value as Stateful).loadStateDict === "function"
  );
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && [Object.prototype, null].includes(Object.getPrototypeOf(value));
}

export function assertShallow(depth: number): void {
  if (depth > MAX_DEPTH) throw new RestitchError("invalid", `the state contains itself, or is over ${MAX_DEPTH} deep`);
}

/** With `only`, other keys at the top are passed over. */
export function leavesOf(state: State, only?: string): Leaves {
  if (!(isPlainObject(state) || state instanceof Map || isStateful(state)) || isTensorValue(state)) {
    throw new RestitchError("invalid", "the state must be an object of named parts, such as { model, optimizer }");
  }
  const leaves: Leaves = { tensors: [], values: [], collections: [], finishers: [] };
  const visit = (value: unknown, path: Path, assign: Cell["assign"], into: Leaves): void => {
    assertShallow(path.length);
    const top = path.length === 1 ? path[0] : undefined;
    if (top !== undefined && (top !== (only ?? top) || value === undefined)) return;
    if (top === EXTRA_STATE) {
      into.extraState = { value, assign };
    } else if (isStateful(value)) {
      const own = { state: value.stateDict() };
      visit(own.state, path, (state) => setProperty(own, "state", state), into);
      into.finishers.push(() => value.loadStateDict(own.state as never));
    } else if (isTensorValue(value)) {
      into.tensors.push(tensorLeaf(value, path));
    } else if (top === "optimizer" && Array.isArray(value) && value.length > 0) {
      for (const optimizer of value) {
        const own: Leaves = { tensors: [], values: [], collections: [], finishers: into.finishers };
        visit(optimizer, path, () => {}, own);
        mergeOptimizer(own, into);
      }
    } else {
      const children = childrenOf(value, path.length);
      if (children.length === 0 && path.length > 0) into.values.push({ name: nameOf(path), path, value, assign });
      if (children.length > 0 && path.length > 0 && !isPlainObject(value)) {
        into.collections.push({ name: nameOf(path), members: children.map(([step]) => nameOf([...path, step])) });
      }
      for (const [step, child] of children) visit(child.value, [...path, step], child.assign, into);
    }
  };
  visit(state, [], () => {}, leaves);
  assertDistinct([...leaves.tensors, ...leaves.values]);
  return leaves;
}

export function tensorLeaf(value: Parameters<typeof asShard>[0], path: Path): TensorLeaf {
  const name = nameOf(path);
  try {
    const { dtype, shape, parts } = asShard(value);
    const local = parts.map(({ offset, size, data }) => ({
      offset,
      size,
      tensor: tensorIn(data, dtype, size),
      memory: data,
    }));
    return { name, path, dtype, shape, parts: local };
  } catch (error) {
    throw withDetails(error, { tensor: name });
  }
}

/** An array of plain values is one value, and so has no children. */
function childrenOf(value: unknown, depth: number): [string | number, Cell][] {
  if (value instanceof Map) {
    return Array.from(value, ([key, child]) => [String(key), { value: child, assign: (it) => value.set(key, it) }]);
  }
  const isList = Array.isArray(value) && holdsStructure(value, depth);
  const entries = isList ? [...value.entries()] : isPlainObject(value) ? Object.entries(value) : [];
  return entries.map(([key, child]) => [
    key,
    { value: child, assign: (it) => setProperty(value as object, String(key), it) },
  ]);
}

function holdsStructure(value: unknown, depth: number): boolean {
  assertShallow(depth);
  if (Array.isArray(value)) return value.some((item) => holdsStructure(item, depth + 1));
  return isPlainObject(value) || value instanceof Map || isTensorValue(value) || isStateful(value);
}

/** Several optimizers share one flat dict, in which a group's options are listed under each of its parameters. */
function mergeOptimizer({ tensors, values }: Leaves, into: Leaves): void {
  const flat = <T>(leaf: T, key: string): T => ({ ...leaf, name: `optimizer.${key}`, path: ["optimizer", key] });
  const groups = new Map(values.map(({ name, value }) => [name, value]));
  const keysOf = ({ name, path }: ValueLeaf | TensorLeaf): string[] => {
    if (path[1] !== "param_groups" || typeof path[2] !== "number") return [nameOf(path.slice(1))];
    const parameters = groups.get(`optimizer.param_groups.${path[2]}.params`);
    if (!Array.isArray(parameters)) {
      throw new RestitchError("invalid", "its group needs `params`, a list of names, to be merged", { tensor: name });
    }
    return path[3] === "params" ? [] : parameters.map((it) => `param_groups.${it}.${nameOf(path.slice(3))}`);
  };
  for (const leaf of tensors) for (const key of keysOf(leaf)) into.tensors.push(flat(leaf, key));
  for (const leaf of values) {
    // Each optimizer may have an empty `state`, and those are no clash.
    if (isEmptyContainer(leaf.value) && leaf.path.length <= 2) continue;
    for (const key of keysOf(leaf)) into.values.push(flat(leaf, key));
  }
}

export function isEmptyContainer(value: unknown): boolean {
  return value instanceof Map ? value.size === 0 : isPlainObject(value) && Object.keys(value).length === 0;
}

export function assertDistinct(leaves: readonly { name: string }[]): void {
  const seen = new Set<string>();
  for (const { name } of leaves) {
    if (seen.has(name)) {
      const hint = name.startsWith("optimizer.") ? "A parameter may belong to one optimizer only" : undefined;
      throw new RestitchError("invalid", "two parts of the state have this one name", { tensor: name, hint });
    }
    seen.add(name);
  }
}
