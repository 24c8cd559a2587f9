import { singleRank } from "../../comm/local.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { Resources } from "../../engine/budget.ts";
import { RestitchError } from "../../errors.ts";
import { layOutBuckets, ownedRanges } from "../../formats/megatron/buckets.ts";
import { type FloatDType, isFloat } from "../../tensor/dtype.ts";
import { gatherToFile, scatterFromFile } from "./dp-zero.ts";
import {
  ADAM_STATES,
  allocate,
  assertParameters,
  assertStateTypes,
  bufferDType,
  type MegatronParameter,
  mapStates,
  type OwnedState,
  withCount,
} from "./parameters.ts";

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

/**
 * The state of Megatron's distributed optimizer: parameters lie in flat buckets, and each data-parallel rank keeps an
 * equal slice of each. It starts as zeros. With no parameters it is a stub, which a `Checkpointer` skips.
 */
export class DistributedOptimizerState {
  readonly parameters: readonly MegatronParameter[];
  /** As they were given, with the defaults filled in. */
  readonly options: Readonly<Required<DistributedOptimizerOptions>>;
  readonly buckets: readonly OptimizerBucket[];
  /** This rank's ranges. Slices cut across parameters. */
  readonly owned: readonly OwnedState[];

  /** `parameters` are in the order that the model registers them. */
  constructor(parameters: readonly MegatronParameter[], options: DistributedOptimizerOptions = {}) {
    const { group = singleRank(), states = ADAM_STATES, paramGroups = [], gradientDType = "float32" } = options;
    const { bucketSize = Number.POSITIVE_INFINITY, alignment = 64, endAlignment = 128, gradScaler = {} } = options;
    this.parameters = [...parameters];
    this.options = { group, states, paramGroups, gradScaler, bucketSize, alignment, endAlignment, gradientDType };
    assertUsable(this);

    const buckets: OptimizerBucket[] = [];
    const owned: OwnedState[] = [];
    for (const [buffer, inBuffer] of intoBuffers(parameters).entries()) {
      const rules = { ranks: group.size, alignment, endAlignment, ...(!inBuffer[0].chunk && { bucketSize }) };
      const counted = inBuffer.map((parameter) => ({ ...withCount(parameter), ownBucket: parameter.tied }));
      let start = 0;
      for (const bucket of layOutBuckets(counted, rules)) {
        const slice = allocate(states, bucket.paddedLength / group.size);
        const members = bucket.members.map((member) => ({ ...member, parameter: member.parameter.parameter }));
        buckets.push({ ...bucket, buffer, start, members, slice });
        start += bucket.paddedLength;
        for (const { parameter, inSlice, ...range } of ownedRanges(bucket, group.rank, group.size)) {
          const state = mapStates(slice, (array) => array.subarray(inSlice, inSlice + range.length));
          owned.push({ parameter: parameter.parameter, ...range, state });
        }
      }
    }
    this.buckets = buckets;
    this.owned = owned;
  }

  /** Streams all ranks' slices to rank 0, which writes them as a `distrib_optim.pt`. All ranks call it. */
  gather(path: string, options: Resources = {}): Promise<void> {
    return gatherToFile(this, path, options);
  }

  /** Rank 0 reads a `distrib_optim.pt` of any age, and streams each rank its slices. All ranks call it. */
  scatter(path: string, options: Resources = {}): Promise<{ warnings: string[] }> {
    return scatterFromFile(this, path, options);
  }
}

function intoBuffers(parameters: readonly MegatronParameter[]): MegatronParameter[][] {
  const buffers = new Map<string, MegatronParameter[]>();
  for (const parameter of parameters.toSorted((a, b) => (a.chunk ?? 0) - (b.chunk ?? 0))) {
    const key = `${parameter.chunk ?? 0} ${bufferDType(parameter)}`;
    if (!buffers.get(key)?.push(parameter)) buffers.set(key, [parameter]);
  }
  return [...buffers.values()];
}

function assertUsable({ parameters, options }: DistributedOptimizerState): void {
  assertParameters(parameters);
  assertStateTypes(options.states);
  for (const name of ["bucketSize", "alignment", "endAlignment"] as const) {
    const value = options[name];
    if ((Number.isInteger(value) && value >= 1) || (name === "bucketSize" && value === Number.POSITIVE_INFINITY))
      continue;
    throw new RestitchError("invalid", `${name} must be a whole number from 1, not ${value}`);
  }
  if (!isFloat(options.gradientDType))
    throw new RestitchError("invalid", `gradientDType must be a floating dtype, not ${options.gradientDType}`);
  const odd = parameters.find(({ expertParallel }) => !expertParallel !== !parameters[0].expertParallel);
  if (odd) {
    const hint = "Make a state for each kind, on its own ranks";
    throw new RestitchError("invalid", "dense and expert parameters share no buffer", { tensor: odd.name, hint });
  }
}
