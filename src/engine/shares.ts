import { rootOf, type Source } from "../tensor/source.ts";
import { Tensor } from "../tensor/tensor.ts";
import type { Plan, Slot } from "./plan.ts";

export interface Share {
  readonly files: Plan;
  /** What other ranks take from the sources that this one must check: none of them may read enough of one alone. */
  readonly alsoCheck: Slot[];
}

/** Deals out whole files, the largest first, each to the rank with the least so far. Every rank gets the same deal. */
export function shareOf(plan: Plan, rank: number, worldSize: number): Share {
  const loads = new Array<number>(Math.min(worldSize, plan.length)).fill(0);
  const owners = new Map(
    plan
      .toSorted((a, b) => b.size - a.size)
      .map((file) => {
        const least = loads.reduce((best, load, index) => (load < loads[best] ? index : best), 0);
        loads[least] += file.size + 1;
        return [file, least];
      }),
  );
  const checkers = new Map<Source, number | undefined>();
  const alsoCheck: Slot[] = [];
  for (const file of plan) {
    const owner = owners.get(file);
    // A deferred tensor reads the whole of its sources, and so checks them itself.
    for (const { name, tensor } of file.covers.values()) {
      const { dtype, shape, pieces } = tensor;
      const mine = pieces.filter(({ source }) => {
        const root = rootOf(source);
        if (!checkers.has(root)) checkers.set(root, owner);
        return owner !== rank && checkers.get(root) === rank;
      });
      if (mine.length > 0) alsoCheck.push({ name, tensor: new Tensor(dtype, shape, mine) });
    }
  }
  return { files: plan.filter((file) => owners.get(file) === rank), alsoCheck };
}
