// The layout of a distributed optimizer's state, as its files need it.
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { FloatDType } from "../../tensor/dtype.ts";
import type { MegatronParameter, OwnedState } from "./parameters.ts";

/** Options of a {@link DistributedOptimizerState}. All its ranks pass the same. */
export interface DistributedOptimizerOptions {
  /** The data-parallel ranks, context-parallel ones included. By default, this one alone. */
  group?: ProcessGroup;
  /** The dtype of each state, by name. By default `param` (the master weight), `exp_avg` and `exp_avg_sq` in float32. */
  states?: Readonly<Record<string, FloatDType>>;
  /** Each group's options, such as `lr` and `step`. A `Checkpointer` saves and fills these very objects. */
  paramGroups?: Record<string, unknown>[];
  /**
   * A float16 job's loss scaler: Megatron's `scale`, `growth_tracker` and `hysteresis_tracker`. A `Checkpointer` saves
   * and fills this very object. By default it holds what a load finds.
   */
  gradScaler?: Record<string, unknown>;
  /** The first chunk closes a bucket once it spans this many elements. By default it never does. */
  bucketSize?: number;
  /** Parameters start at multiples of this. The default is 64. */
  alignment?: number;
  /** Buckets end at a multiple of both this and the number of ranks. The default is 128. */
  endAlignment?: number;
  /** The dtype that gradients are reduced in, by which Megatron looks up a buffer. The default is float32. */
  gradientDType?: FloatDType;
}

/** A stretch of a flat buffer, of which each rank keeps an equal slice. */
export interface OptimizerBucket {
  /** The number of its buffer. There is one for each chunk and dtype. */
  readonly buffer: number;
  /** Where it begins in the buffer. */
  readonly start: number;
  /** Its length with the gaps between parameters, and without the padding at its end. This much is saved. */
  readonly length: number;
  readonly paddedLength: number;
  /** Each with its first element's place in the bucket. */
  readonly members: readonly { readonly parameter: MegatronParameter; readonly start: number }[];
  /** This rank's slice of each state, of which `owned` holds views. */
  readonly slice: OwnedState["state"];
}

export interface FlatState {
  readonly parameters: readonly MegatronParameter[];
  readonly options: Readonly<Required<DistributedOptimizerOptions>>;
  readonly buckets: readonly OptimizerBucket[];
  readonly owned: readonly OwnedState[];
}
