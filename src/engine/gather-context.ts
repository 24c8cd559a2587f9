import type { ByteSource, StoredSource } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { ArenaLayout } from "./budget.ts";
import type { CrcCheck } from "./checksums.ts";

/** An axis of a block, with its strides in elements on both sides. */
export interface Axis {
  readonly length: number;
  readonly from: number;
  readonly to: number;
}

export interface GatherContext {
  readonly layout: ArenaLayout;
  readonly checks: ReadonlyMap<StoredSource, CrcCheck>;
  /** For each source with a formula: its inputs, in terms of stored sources. */
  readonly inputs: ReadonlyMap<ByteSource, readonly Tensor[]>;
}
