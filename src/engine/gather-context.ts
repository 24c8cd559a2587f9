import type { ByteSource } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { ArenaLayout } from "./budget.ts";
import type { JobChecks } from "./job-checks.ts";

/** An axis of a block, with its strides in elements on both sides. */
export interface Axis {
  readonly length: number;
  readonly from: number;
  readonly to: number;
}

export interface GatherContext {
  readonly layout: ArenaLayout;
  readonly checks: JobChecks;
  /** Gives the inputs of each source with a formula, in terms of stored sources. */
  readonly opened: { inputsOf(computed: ByteSource): readonly Tensor[] };
}
