// Checks that need values, and so wait until a job needs the entries they guard.
import { examine } from "../engine/execute.ts";
import { Comparison } from "../engine/probes.ts";
import type { ReadOptions } from "../engine/read.ts";
import type { RestitchError } from "../errors.ts";
import { type Box, formatShape, unravel } from "../tensor/box.ts";
import { exactCover } from "../tensor/cover.ts";
import { overlaps } from "../tensor/overlaps.ts";
import { crop, type Piece, type Tensor, tensorOver } from "../tensor/tensor.ts";

export interface ValueCheck {
  /** The names of the entries that cannot be trusted until it has passed. */
  readonly guards: readonly string[];
  /** More such names, in a set that many checks share. */
  readonly alsoGuards?: ReadonlySet<string>;
  /** Two tensors of one shape whose values must be equal. A check without them is known to fail. */
  readonly equal?: readonly [Tensor, Tensor];
  /** `where` is such as "at [3, 0]". */
  failure(where: string): RestitchError;
}

interface Part {
  readonly box: Box;
  readonly probe: Comparison;
}

/** Of one job, so that objects for every chunk are not held at once. */
const MAX_COMPARISONS = 2 ** 13;

const passed = new WeakSet<ValueCheck>();

/** The checks that guard any of these entries. */
export function checksOf(checks: readonly ValueCheck[] = [], entries: readonly { name: string }[]): ValueCheck[] {
  if (checks.length === 0) return [];
  const names = new Set(entries.map(({ name }) => name));
  const shared = [...new Set(checks.map(({ alsoGuards }) => alsoGuards))];
  const needed = new Set(shared.filter((set) => set && entries.some(({ name }) => set.has(name))));
  return checks.filter(({ guards, alsoGuards }) => needed.has(alsoGuards) || guards.some((name) => names.has(name)));
}

/** Runs checks on all threads and in fixed memory, and throws for the first that fails. One that has passed is skipped. */
export async function assertChecksPass(checks: readonly ValueCheck[], options: ReadOptions = {}): Promise<void> {
  const group = new Map<ValueCheck, Part[]>();
  let count = 0;
  for (const check of checks.filter((it) => !passed.has(it))) {
    const parts = comparisonsOf(check, options.origin);
    group.set(check, parts);
    count += parts.length;
    if (count < MAX_COMPARISONS) continue;
    await assertGroupPasses(group, options);
    group.clear();
    count = 0;
  }
  await assertGroupPasses(group, options);
}

async function assertGroupPasses(group: ReadonlyMap<ValueCheck, Part[]>, options: ReadOptions): Promise<void> {
  const probes = [...group.values()].flat().map(({ probe }) => probe);
  const { signal, memory, threads } = options;
  if (probes.length > 0) await examine({ signal, memory, threads, probes, checkShare: Number.POSITIVE_INFINITY });
  for (const [check, parts] of group) {
    if (!check.equal) throw check.failure("");
    for (const { box, probe } of parts.filter(({ probe }) => probe.count > 0)) {
      const at = unravel(box.size, probe.absolute.index).map((within, axis) => box.offset[axis] + within);
      throw check.failure(`at ${formatShape(at)}`);
    }
    passed.add(check);
  }
}

/** Comparing piece by piece reads each shard in one run, with nothing to weave together. */
function comparisonsOf({ guards: [name], equal }: ValueCheck, origin?: string): Part[] {
  if (!equal) return [];
  const [left, right] = equal.map((tensor) => exactCover(tensor, name, origin));
  return overlaps(left, right).map(([a, b, box]) => {
    const [one, other] = [a, b].map((piece) => ({ name, tensor: pieceAsTensor(crop(piece, box)) }));
    return { box, probe: new Comparison(one, other) };
  });
}

/** A piece on its own, as a tensor of its size. */
export function pieceAsTensor({ source, size, start, strides }: Piece): Tensor {
  return tensorOver(source, size, start, strides);
}
