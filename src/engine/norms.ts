import { withExactCover } from "../tensor/cover.ts";
import { cast, type Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import type { ArenaLayout } from "./budget.ts";
import { NORM_RESULTS } from "./kernels/norms.ts";
import type { Slot } from "./plan.ts";
import type { Probe } from "./probes.ts";
import { MEASURE_NORMS } from "./program.ts";

/** All but the two counts are over the finite values. */
export interface Norms {
  squares: number;
  greatest: number;
  /** The squared distance from the version before, or 0 for the first. */
  distance: number;
  nan: number;
  infinite: number;
}

/** Measures up to four versions of one floating tensor side by side, so that each is read once. */
export class NormScan implements Probe {
  readonly slots: readonly Slot[];
  readonly norms: readonly Norms[];

  constructor(name: string, versions: readonly Tensor[]) {
    this.slots = versions.map((version) => ({ name, tensor: cast(withExactCover(version, name), "float32") }));
    this.norms = versions.map(() => ({ squares: 0, greatest: 0, distance: 0, nan: 0, infinite: 0 }));
  }

  emit(batch: Batch, _: ArenaLayout, places: readonly number[], _first: number, count: number): void {
    for (const [index, norms] of this.norms.entries()) {
      const instruction = [MEASURE_NORMS, places[index], places[Math.max(index - 1, 0)], count];
      batch.measure(instruction, NORM_RESULTS, ([squares, greatest, distance, nan, infinite]) => {
        norms.squares += squares;
        norms.greatest = Math.max(norms.greatest, greatest);
        norms.distance += distance;
        norms.nan += nan;
        norms.infinite += infinite;
      });
    }
  }
}
