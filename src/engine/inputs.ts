// What a job's computed sources are computed from.
import { withExactCover } from "../tensor/cover.ts";
import { type ByteSource, rootOf } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { FormulaNeeds } from "./budget.ts";
import { MXFP4_BLOCK } from "./formula.ts";
import type { Slot } from "./plan.ts";
import { assertUndamaged, openContainers, unpacked } from "./unpack.ts";

/** For each source with a formula, at any depth: its inputs, with exactly one stored piece for every element. */
export type Inputs = ReadonlyMap<ByteSource, readonly Tensor[]>;

/** The sources with a formula that these tensors lie in. */
export function computedIn(tensors: Iterable<Tensor>): ByteSource[] {
  const found = new Set<ByteSource>();
  for (const { listed } of tensors) {
    for (const piece of listed) {
      const root = rootOf(piece.source);
      if (root.kind === "stored" && root.bytes.formula) found.add(root.bytes);
    }
  }
  return [...found];
}

/** `computedIn`, at any depth. */
export function computedUnder(tensors: Iterable<Tensor>): ByteSource[] {
  const found = new Set(computedIn(tensors));
  for (const { inputs = [] } of found) for (const bytes of computedIn(inputs)) found.add(bytes);
  return [...found];
}

export async function openInputs(slots: Iterable<Slot>): Promise<Inputs> {
  const opened = new Map<ByteSource, Tensor[]>();
  for (let level = computedIn(Array.from(slots, ({ tensor }) => tensor)); level.length > 0; ) {
    const covers = level.map(({ name, inputs = [] }) => inputs.map((input) => withExactCover(input, name)));
    await openContainers(covers.flat());
    for (const [index, bytes] of level.entries()) {
      const stored = covers[index].map(unpacked);
      for (const input of stored) assertUndamaged(input, bytes.name);
      opened.set(bytes, stored);
    }
    level = computedIn(covers.flat()).filter((bytes) => !opened.has(bytes));
  }
  return opened;
}

export function formulaNeeds(tensors: Iterable<Tensor>): FormulaNeeds {
  const depthOf = ({ inputs = [] }: ByteSource): number => 1 + Math.max(0, ...computedIn(inputs).map(depthOf));
  let [depth, rank] = [0, 0];
  for (const bytes of computedUnder(tensors)) {
    const { formula, inputs = [] } = bytes;
    depth = Math.max(depth, depthOf(bytes));
    if (formula?.kind === "add-product") rank = Math.max(rank, inputs[1].shape[1]);
    if (formula?.kind === "decode-mxfp4") rank = Math.max(rank, MXFP4_BLOCK);
  }
  return { depth, rank };
}
