// Checks that need values, and so wait until a job needs the entries they guard.
import { examine } from "../engine/execute.ts";
import { Comparison } from "../engine/probes.ts";
import type { ReadOptions } from "../engine/read.ts";
import type { RestitchError } from "../errors.ts";
import { type Box, formatShape, rowMajorStrides } from "../tensor/box.ts";
import { exactCover } from "../tensor/cover.ts";
import { overlaps } from "../tensor/overlaps.ts";
import { crop, type Piece, Tensor } from "../tensor/tensor.ts";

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

const passed = new WeakSet<ValueCheck>();

/** The checks that guard any of these entries. */
export function checksOf(
  checks: readonly ValueCheck[] | undefined,
  entries: readonly { name: string }[],
): ValueCheck[] {
  if (!checks) return [];
  const names = new Set(entries.map(({ name }) => name));
  const shared = [...new Set(checks.map(({ alsoGuards }) => alsoGuards))];
  const needed = new Set(shared.filter((set) => set && entries.some(({ name }) => set.has(name))));
  return checks.filter(({ guards, alsoGuards }) => needed.has(alsoGuards) || guards.some((name) => names.has(name)));
}

/** Runs checks on all threads and in fixed memory, and gives an error for each that fails. None passes twice. */
async function failedChecks(checks: readonly ValueCheck[], options: ReadOptions = {}): Promise<RestitchError[]> {
  const pending = checks.filter((check) => !passed.has(check));
  const parts = pending.map((check) => comparisonsOf(check, options.origin));
  const probes = parts.flat().map(({ probe }) => probe);
  const { signal, memory, threads } = options;
  if (probes.length > 0) await examine({ signal, memory, threads, probes, checkShare: Number.POSITIVE_INFINITY });
  return pending.flatMap((check, index) => {
    if (!check.equal) return [check.failure("")];
    const differing = parts[index].find(({ probe }) => probe.count > 0);
    if (!differing) {
      passed.add(check);
      return [];
    }
    const { box, probe } = differing;
    const strides = rowMajorStrides(box.size);
    const at = box.offset.map(
      (start, axis) => start + (Math.floor(probe.absolute.index / strides[axis]) % box.size[axis]),
    );
    return [check.failure(`at ${formatShape(at)}`)];
  });
}

export async function assertChecksPass(checks: readonly ValueCheck[], options: ReadOptions = {}): Promise<void> {
  const [failure] = await failedChecks(checks, options);
  if (failure) throw failure;
}

/** Comparing piece by piece reads each shard in one run, with nothing to weave together. */
function comparisonsOf({ guards: [name], equal }: ValueCheck, origin?: string): { box: Box; probe: Comparison }[] {
  if (!equal) return [];
  const [left, right] = equal.map((tensor) => exactCover(tensor, name, origin));
  return overlaps(left, right).map(([a, b, box]) => {
    const slot = (piece: Piece): { name: string; tensor: Tensor } => {
      const part = { ...crop(piece, box), offset: box.offset.map(() => 0) };
      return { name, tensor: new Tensor(piece.source.dtype, box.size, [part]) };
    };
    return { box, probe: new Comparison(slot(a), slot(b)) };
  });
}
