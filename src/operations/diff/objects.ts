// Walks two Python values side by side. Containers count by what they hold, since formats change their types.

import { isDeepStrictEqual } from "node:util";
import { numpyArrayOf } from "../../encodings/pickle/numpy.ts";
import {
  attributesOf,
  entriesOf,
  itemsOf,
  numberOf,
  objectOf,
  PyFloat,
  PyGlobal,
  PyObject,
  PyPersistentId,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import type { Tolerance } from "../../engine/probes.ts";
import { keyName, namedValuesOf, toPlain } from "../../state/plain.ts";
import { repr } from "../../state/repr.ts";
import { Tensor } from "../../tensor/tensor.ts";
import type { Difference } from "./difference.ts";

/** A long list of numbers, such as a generator's state, is one difference rather than hundreds. */
const MAX_LISTED_ITEMS = 8;

export interface Walk {
  readonly differences: Difference[];
  /** The tensors that stand at the same place on both sides. */
  readonly tensors: { name: string; a: Tensor; b: Tensor }[];
}

/** What a container or an instance holds, by name. */
function partsOf(value: PyValue): Map<string, PyValue> | undefined {
  const named = namedValuesOf(value);
  if (named) return new Map(Array.from(named, ([key, child]) => [keyName(key), child]));
  const items = itemsOf(value);
  if (items) return new Map(items.map((item, index) => [String(index), item]));
  if (value instanceof PyPersistentId) return new Map([["id", value.id]]);
  if (!(value instanceof PyObject)) return undefined;
  const attributes = attributesOf(value);
  const { callable: __class__, args: __args__, keywords: __keywords__, items: __items__ } = value;
  const record = { __class__, __args__, __keywords__, __items__, __state__: attributes ? undefined : value.state };
  const parts = Object.entries(record).filter((part): part is [string, PyValue] => part[1] !== undefined);
  return new Map([...parts, ...Array.from(attributes ?? [], ([key, child]) => [keyName(key), child] as const)]);
}

/** Values that are pickled in several ways, in one form. */
function canonical(value: PyValue): unknown {
  const isSet = objectOf(value, "builtins.set", "builtins.frozenset");
  const isPath = value instanceof PyObject && value.type.startsWith("pathlib.");
  if (!isSet && !isPath && !numpyArrayOf(value)) return undefined;
  const plain = toPlain(value, repr);
  return isSet && Array.isArray(plain) ? new Set(plain) : plain;
}

function isSameLeaf(a: PyValue, b: PyValue, { atol = 0, rtol = 0 }: Tolerance): boolean {
  const [x, y] = [numberOf(a), numberOf(b)];
  if (x !== undefined && y !== undefined) {
    const isFloat = [a, b].some((value) => value instanceof PyFloat || !Number.isInteger(value));
    return (
      x === y || Object.is(x, y) || (isFloat && Number.isFinite(y) && Math.abs(x - y) <= atol + rtol * Math.abs(y))
    );
  }
  if (a instanceof Uint8Array && b instanceof Uint8Array) return Buffer.compare(a, b) === 0;
  return a instanceof PyGlobal && b instanceof PyGlobal ? a.path === b.path : a === b;
}

/** Adds to `walk` where two values differ, and the tensors in them that are left to compare. */
export function walkValues(name: string, a: PyValue, b: PyValue, tolerance: Tolerance, walk: Walk): void {
  const visited = new Map<PyValue, Set<PyValue>>();
  const pending: [string, PyValue | undefined, PyValue | undefined][] = [[name, a, b]];
  const show = (value: PyValue | undefined): string => (value === undefined ? "nothing" : repr(value, 2));
  for (const [path, x, y] of pending) {
    const differ = (): unknown => walk.differences.push({ name: path, kind: "object", a: show(x), b: show(y) });
    if (x === undefined || y === undefined) {
      differ();
      continue;
    }
    if (x instanceof Tensor && y instanceof Tensor) {
      walk.tensors.push({ name: path, a: x, b: y });
      continue;
    }
    const [plainX, plainY] = [canonical(x), canonical(y)];
    if (plainX !== undefined || plainY !== undefined) {
      if (!isDeepStrictEqual(plainX, plainY)) differ();
      continue;
    }
    const [left, right] = [partsOf(x), partsOf(y)];
    if (!left || !right || !entriesOf(x) !== !entriesOf(y)) {
      if (!isSameLeaf(x, y, tolerance)) differ();
      continue;
    }
    if (visited.get(x)?.has(y)) continue;
    visited.set(x, (visited.get(x) ?? new Set()).add(y));
    const [xs, ys] = [itemsOf(x), itemsOf(y)];
    if (xs && ys && xs.length > MAX_LISTED_ITEMS && xs.every((item) => typeof item !== "object")) {
      if (xs.length !== ys.length || xs.some((item, index) => !isSameLeaf(item, ys[index], tolerance))) differ();
      continue;
    }
    for (const key of new Set([...left.keys(), ...right.keys()])) {
      pending.push([path === "" ? key : `${path}.${key}`, left.get(key), right.get(key)]);
    }
  }
}
