// Between nested state and its flat list of entries.
import { entriesOf, type PyDict, PyObject, PyTuple, type PyValue } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { FREE_EXPANSION, MAX_ENTRIES, MAX_REPEATS, MAX_STATE_DEPTH, overLimit } from "../limits.ts";
import { Tensor } from "../tensor/tensor.ts";
import { type Entry, entryAt, nameOf, type Path, type PathStep } from "./entry.ts";

const LONG_NAME = 1024;

function sequenceOf(value: PyValue | undefined): PyValue[] | undefined {
  return Array.isArray(value) ? value : value instanceof PyTuple ? value.items : undefined;
}

/** Enters every dict that has entries, and every list or tuple with a tensor or a dict somewhere inside. */
export function flatten(root: PyValue, prefix: Path = []): Entry[] {
  const entries: Entry[] = [];
  const ancestors = new Set<PyValue>();
  const structured = new Map<PyValue, boolean>();
  const entered = new Set<PyValue>();
  let [repeats, longNames] = [0, 0];
  const isStructured = (value: PyValue, depth: number): boolean => {
    if (depth > MAX_STATE_DEPTH)
      throw new RestitchError("unsupported", `the state is nested over ${MAX_STATE_DEPTH} deep`);
    const items = sequenceOf(value);
    if (!items) return value instanceof Tensor || entriesOf(value) !== undefined;
    if (!structured.has(value)) {
      structured.set(value, false);
      if (items.some((item) => isStructured(item, depth + 1))) structured.set(value, true);
    }
    return structured.get(value) as boolean;
  };
  const visit = (value: PyValue, path: Path): void => {
    const children = isStructured(value, path.length) ? (entriesOf(value) ?? sequenceOf(value)) : undefined;
    if (!children || (children instanceof Map && children.size === 0) || ancestors.has(value)) {
      const entry = entryAt(path, value);
      if (entries.push(entry) > MAX_ENTRIES) throw overLimit(`the state has over ${MAX_ENTRIES} entries`);
      // A key is stored once, and is part of every name below it.
      if (entry.name.length > LONG_NAME) longNames += entry.name.length;
      if (longNames > FREE_EXPANSION)
        throw overLimit(`the state's long names come to over ${FREE_EXPANSION} characters`);
      return;
    }
    if (entered.has(value)) repeats += children instanceof Map ? children.size : children.length;
    if (repeats > MAX_REPEATS) throw overLimit(`the state's shared containers repeat over ${MAX_REPEATS} values`);
    entered.add(value);
    ancestors.add(value);
    for (const [key, child] of children.entries()) {
      const step = Array.isArray(children) || typeof key === "string" ? (key as string | number) : { key };
      visit(child, [...path, step]);
    }
    ancestors.delete(value);
  };
  visit(root, prefix);
  return entries;
}

/** Joins the entries below each container of `tree` for which `isOneValue` holds into one entry. */
export function joinContainers(
  entries: readonly Entry[],
  tree: PyValue | undefined,
  isOneValue: (container: PyValue) => boolean,
): Entry[] {
  const joined = new Map<string, { path: Path; container: PyValue; parts: Entry[] }>();
  const kept = entries.flatMap((entry): (Entry | string)[] => {
    let container = tree;
    for (const [depth, step] of entry.path.entries()) {
      if (container === undefined) break;
      if (depth > 0 && isOneValue(container)) {
        const path = entry.path.slice(0, depth);
        const part = { ...entry, path: entry.path.slice(depth) };
        if (joined.get(nameOf(path))?.parts.push(part)) return [];
        joined.set(nameOf(path), { path, container, parts: [part] });
        return [nameOf(path)];
      }
      container = childOf(entriesOf(container) ?? sequenceOf(container), step);
    }
    return [entry];
  });
  return kept.flatMap((entry) => {
    const group = typeof entry === "string" ? joined.get(entry) : undefined;
    return group ? entryAt(group.path, nest(group.parts, group.container)) : (entry as Entry);
  });
}

/** A container under construction. */
interface Node {
  readonly value: PyValue;
  readonly children: PyDict | PyValue[];
  /** What stood at its path in the template. */
  readonly original: PyValue | undefined;
}

function keyOf(step: PathStep): PyValue {
  return typeof step === "object" ? step.key : step;
}

function childOf(children: PyDict | PyValue[] | undefined, step: PathStep): PyValue | undefined {
  return Array.isArray(children) ? (typeof step === "number" ? children[step] : undefined) : children?.get(keyOf(step));
}

/** An empty container that `step` can index, of the same type as `original` if that is one. */
function emptyNode(step: PathStep, original: PyValue | undefined): Node {
  if (typeof step === "number") {
    const items: PyValue[] = [];
    return { value: original instanceof PyTuple ? new PyTuple(items) : items, children: items, original };
  }
  const children: PyDict = new Map();
  if (!(original instanceof PyObject) || !entriesOf(original)) return { value: children, children, original };
  const inArguments = original.entries === undefined && original.type === "collections.Counter";
  const value = new PyObject(original.how, original.callable, inArguments ? [children] : original.args, original.state);
  if (!inArguments) value.entries = children;
  return { value, children, original };
}

/** Builds the nested state again. Containers take their types from `template`; missing list items become `None`. */
export function nest(entries: readonly Entry[], template?: PyValue): PyValue {
  if (entries.length === 1 && entries[0].path.length === 0) return entries[0].value;
  const root = emptyNode(entries[0]?.path[0] ?? "", template);
  const nodes = new Map<PyValue | undefined, Node>([[root.value, root]]);
  for (const { name, path, value } of entries) {
    const clash = (): RestitchError =>
      new RestitchError("invalid", "another entry takes its place in the nested state", { tensor: name });
    if (path.length === 0) throw clash();
    const trail = [root];
    for (const [depth, step] of path.entries()) {
      const { children, original } = trail[depth];
      const existing = childOf(children, step);
      const isLast = depth === path.length - 1;
      if (Array.isArray(children) !== (typeof step === "number")) throw clash();
      if (existing !== undefined) {
        const node = nodes.get(existing);
        if (isLast || !node) throw clash();
        trail.push(node);
      } else if (isLast) {
        // A value that is one of its own ancestors closes a cycle, which must lead to the new container.
        setChild(children, step, trail.find((node) => node.original === value)?.value ?? value);
      } else {
        const node = emptyNode(path[depth + 1], childOf(entriesOf(original) ?? sequenceOf(original), step));
        nodes.set(node.value, node);
        setChild(children, step, node.value);
        trail.push(node);
      }
    }
  }
  for (const { children } of nodes.values()) {
    if (Array.isArray(children)) for (let index = 0; index < children.length; index++) children[index] ??= null;
  }
  return root.value;
}

function setChild(children: PyDict | PyValue[], step: PathStep, value: PyValue): void {
  if (!Array.isArray(children)) children.set(keyOf(step), value);
  else if ((step as number) < MAX_ENTRIES) children[step as number] = value;
  else throw new RestitchError("damaged", `${step} is too large for a list index`);
}
