import { groupBy } from "../../collections.ts";
import { singleRank } from "../../comm/local.ts";
import type { Resources } from "../../engine/budget.ts";
import { assertPositiveIntegers, RestitchError } from "../../errors.ts";
import { layOutBuckets, ownedRanges } from "../../formats/megatron/buckets.ts";
import { isFloat } from "../../tensor/dtype.ts";
import { gatherToFile, scatterFromFile } from "./dp-zero.ts";
import type { DistributedOptimizerOptions, FlatState, OptimizerBucket } from "./flat-state.ts";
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
  const byChunk = parameters.toSorted((a, b) => (a.chunk ?? 0) - (b.chunk ?? 0));
  return [...groupBy(byChunk, (parameter) => `${parameter.chunk ?? 0} ${bufferDType(parameter)}`).values()];
}

function assertUsable({ parameters, options }: FlatState): void {
  assertParameters(parameters);
  assertStateTypes(options.states);
  const { bucketSize, alignment, endAlignment } = options;
  assertPositiveIntegers({ ...(bucketSize !== Number.POSITIVE_INFINITY && { bucketSize }), alignment, endAlignment });
  if (!isFloat(options.gradientDType))
    throw new RestitchError("invalid", `gradientDType must be a floating dtype, not ${options.gradientDType}`);
  const odd = parameters.find(({ expertParallel }) => !expertParallel !== !parameters[0].expertParallel);
  if (odd) {
    const hint = "Make a state for each kind, on its own ranks";
    throw new RestitchError("invalid", "dense and expert parameters share no buffer", { tensor: odd.name, hint });
  }
}
