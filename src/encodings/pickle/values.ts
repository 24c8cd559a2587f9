// Python values as inert data, keeping what Python had, so that they can be written back unchanged.
import type { Tensor } from "../../tensor/tensor.ts";

/**
 * `None` is `null`, `bytes` a `Uint8Array`, `list` an array and `dict` a `Map`. An `int` is a whole number, or a
 * bigint beyond 2^53. A `float` is any other number, or a `PyFloat` where it would pass for an `int`.
 */
export type PyValue =
  | null
  | boolean
  | number
  | bigint
  | string
  | Uint8Array
  | PyValue[]
  | PyDict
  | PyFloat
  | PyTuple
  | PyGlobal
  | PyObject
  | PyPersistentId
  | Tensor;

export type PyDict = Map<PyValue, PyValue>;

export class PyFloat {
  readonly value: number;

  constructor(value: number) {
    this.value = value;
  }
}

export class PyTuple {
  readonly items: PyValue[];

  constructor(items: PyValue[]) {
    this.items = items;
  }
}

/** The name of a class or a function. It is never looked up. */
export class PyGlobal {
  readonly module: string;
  readonly name: string;
  /** `module.name` */
  readonly path: string;

  constructor(module: string, name: string) {
    this.module = module;
    this.name = name;
    this.path = `${module}.${name}`;
  }
}

/** A record of how Python would build an object. Nothing is ever called. */
export class PyObject {
  /** `call` is `callable(*args)`, and `new` is `callable.__new__(callable, *args, **keywords)`. */
  readonly how: "call" | "new";
  readonly callable: PyValue;
  readonly args: PyValue[];
  keywords?: PyDict;
  /** What `__setstate__` would get: usually a dict of attributes. */
  state?: PyValue;
  /** The entries of a dict subclass. */
  entries?: PyDict;
  /** The items of a list subclass. */
  items?: PyValue[];

  constructor(how: "call" | "new", callable: PyValue, args: PyValue[], state?: PyValue) {
    this.how = how;
    this.callable = callable;
    this.args = args;
    this.state = state;
  }

  /** Such as `argparse.Namespace`. */
  get type(): string {
    return this.callable instanceof PyGlobal ? this.callable.path : "object";
  }
}

/** A reference to something kept outside the pickle, such as a torch storage. */
export class PyPersistentId {
  readonly id: PyValue;

  constructor(id: PyValue) {
    this.id = id;
  }
}

export function float(value: number): number | PyFloat {
  return Number.isInteger(value) ? new PyFloat(value) : value;
}

export function tuple(...items: PyValue[]): PyTuple {
  return new PyTuple(items);
}

/** A dict with string keys. Whole-number keys would be reordered by JavaScript: use a `Map` for those. */
export function dict(entries: Record<string, PyValue>): PyDict {
  return new Map(Object.entries(entries));
}

export function call(callable: PyGlobal, ...args: PyValue[]): PyObject {
  return new PyObject("call", callable, args);
}

/** An ordinary instance with these attributes. */
export function instance(type: PyGlobal, attributes?: Record<string, PyValue>): PyObject {
  return new PyObject("new", type, [], attributes && dict(attributes));
}

/** `value`, if it is an object of one of these types. */
export function objectOf(value: PyValue | undefined, ...types: string[]): PyObject | undefined {
  return value instanceof PyObject && types.includes(value.type) ? value : undefined;
}

export function numberOf(value: PyValue | undefined): number | undefined {
  return value instanceof PyFloat ? value.value : typeof value === "number" ? value : undefined;
}

/** The entries of a dict or of any subclass of dict. */
export function entriesOf(value: PyValue | undefined): PyDict | undefined {
  if (value instanceof Map) return value;
  if (!(value instanceof PyObject)) return undefined;
  if (value.entries) return value.entries;
  if (value.type === "collections.Counter" && value.args[0] instanceof Map) return value.args[0];
  return objectOf(value, "collections.OrderedDict", "collections.defaultdict") ? new Map() : undefined;
}

/** The items of a list, a tuple or a `torch.Size`. */
export function itemsOf(value: PyValue | undefined): PyValue[] | undefined {
  if (Array.isArray(value)) return value;
  if (value instanceof PyTuple) return value.items;
  const sizes = objectOf(value, "torch.Size")?.args[0];
  return sizes instanceof PyTuple ? sizes.items : Array.isArray(sizes) ? sizes : undefined;
}

/** An instance's attributes, from its `__dict__` and its slots. */
export function attributesOf(value: PyValue | undefined): PyDict | undefined {
  const state = value instanceof PyObject ? value.state : undefined;
  if (state instanceof Map) return state;
  const parts = state instanceof PyTuple && state.items.length === 2 ? state.items : [];
  if (!(parts[1] instanceof Map) || !(parts[0] === null || parts[0] instanceof Map)) return undefined;
  return new Map([...(parts[0] ?? []), ...parts[1]]);
}

/** Follows dict keys, attributes and list indexes. */
export function lookup(value: PyValue | undefined, ...keys: (string | number)[]): PyValue | undefined {
  let found = value;
  for (const key of keys) {
    const named = entriesOf(found) ?? attributesOf(found);
    found = named ? named.get(key) : typeof key === "number" ? itemsOf(found)?.[key] : undefined;
  }
  return found;
}

/** Everything that `value` directly refers to. */
export function referencesOf(value: PyValue): PyValue[] {
  if (Array.isArray(value)) return value;
  if (value instanceof PyTuple) return value.items;
  if (value instanceof Map) return [...value.keys(), ...value.values()];
  if (value instanceof PyPersistentId) return [value.id];
  if (!(value instanceof PyObject)) return [];
  return [value.callable, value.args, value.keywords, value.state, value.entries, value.items].filter(
    (it) => it !== undefined,
  );
}

/** `value` and everything it refers to at any depth, once each. */
export function* reachableFrom(value: PyValue): Generator<PyValue> {
  const seen = new Set<PyValue>([value]);
  for (const each of seen) {
    yield each;
    for (const child of referencesOf(each)) if (typeof child === "object") seen.add(child);
  }
}
