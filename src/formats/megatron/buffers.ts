// Which of a rank's parameters share each flat buffer of the distributed optimizer, and where they lie in it.
import { groupBy } from "../../collections.ts";
import { RestitchError } from "../../errors.ts";
import { VISION_MODEL } from "../../models/blocks/vision.ts";
import { reshape, split } from "../../tensor/compose.ts";
import { type DType, isNarrowFloat } from "../../tensor/dtype.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Args } from "./args.ts";
import { type BucketRules, coalesce, fitBuckets, layOutBuckets, PARAMETER_ALIGNMENT } from "./buckets.ts";
import { hasQuantizableName, isTrained } from "./descriptions.ts";
import type { FlatBuffer } from "./distrib-optim.ts";
import { layerOf } from "./names.ts";
import { expertDataParallelism, type Rank } from "./ranks.ts";
import type { Chunks, Shard } from "./shards.ts";

export interface BufferPlan {
  readonly dtype: DType;
  readonly shards: readonly Shard[];
  readonly rules: BucketRules;
}

/** Whether a job that keeps its weights in FP8 does so for this one. */
export function isQuantizable(name: string, args: Args): boolean {
  const layer = layerOf(name)?.index;
  if (layer === undefined || name.startsWith(VISION_MODEL) || !hasQuantizableName(name)) return false;
  if (!args.flag("first_last_layers_bf16")) return true;
  const end = (args.number("num_layers") ?? 0) - (args.number("num_layers_at_end_in_bf16") ?? 1);
  return layer >= (args.number("num_layers_at_start_in_bf16") ?? 1) && layer < end;
}

export interface BufferChoice {
  /** Which of the rank's parameters this optimizer takes. */
  readonly takes: (shard: Shard) => boolean;
  /** Whether FP8 weights have buffers of their own. */
  readonly splitsFp8: boolean;
}

/** A buffer for each chunk and dtype, in Megatron's order. */
export function planBuffers(
  chunks: Chunks,
  rank: Pick<Rank, "pp">,
  args: Args,
  { takes, splitsFp8 }: BufferChoice,
): BufferPlan[] {
  const { degrees } = args;
  const trained = chunks.map((chunk) => chunk.filter(({ name }) => isTrained(name)));
  const bucketSize = args.bucketSize(trained.flat().reduce((sum, { count }) => sum + count, 0));
  const usual = args.flag("fp16") ? "float16" : "bfloat16";
  return trained.flatMap((chunk, index) => {
    const byDType = groupBy(chunk.filter(takes), (shard): DType => {
      const isNarrow = isNarrowFloat(shard.dtype) || shard.dtype === "uint8";
      const isApart = splitsFp8 && (isNarrow || isQuantizable(shard.name, args));
      return isApart ? "uint8" : isNarrow ? usual : shard.dtype;
    });
    const isBucketed = index === 0 && rank.pp === 0 && !args.flag("overlap_param_gather_with_optimizer_step");
    return Array.from(byDType, ([dtype, shards]) => ({
      dtype,
      shards,
      rules: {
        ranks: shards[0].expertParallel ? Math.ceil(expertDataParallelism(degrees)) : degrees.dp,
        bucketSize: isBucketed ? bucketSize : undefined,
        endAlignment: args.flag("ddp_pad_buckets_for_high_nccl_busbw") ? 2 ** 16 : undefined,
      },
    }));
  });
}

/** Cuts stored buffers into their parameters' states. Lengths must agree; values are checked later. */
export function* nameBuffers(
  stored: readonly FlatBuffer[],
  plans: readonly BufferPlan[],
): Generator<[shard: Shard, state: string, Tensor]> {
  if (stored.length !== plans.length)
    throw new RestitchError("unsupported", `it has ${stored.length} buffers, where the model fills ${plans.length}`);
  for (const [index, buffer] of stored.entries()) {
    for (const [state, array] of buffer.states) {
      const members = findLayout(plans[index], array.count, buffer.bucketLengths);
      let end = 0;
      const lengths = members.flatMap(({ parameter, start }) => {
        const gap = start - end;
        end = start + parameter.count;
        return [gap, parameter.count];
      });
      const parts = split(array, 0, [...lengths, array.count - end]);
      for (const [at, { parameter }] of members.entries())
        yield [parameter, state, reshape(parts[2 * at + 1], parameter.shape)];
    }
  }
}

/** The version of Megatron is not recorded, so the rules of each are tried, newest first. */
function findLayout(
  { shards, rules }: BufferPlan,
  length: number,
  bucketLengths: readonly number[] | undefined,
): readonly { parameter: Shard; start: number }[] {
  const candidates = bucketLengths
    ? [PARAMETER_ALIGNMENT, 1].map((alignment) => fitBuckets(shards, bucketLengths, alignment) ?? [])
    : [{}, { padsBeforeOwnBucket: true }, { alignment: 1 }].map((age) => layOutBuckets(shards, { ...rules, ...age }));
  const layout = candidates.map(coalesce).find((candidate) => candidate.length === length);
  if (layout) return layout.members;
  const expected = coalesce(layOutBuckets(shards, rules)).length;
  const reason = `a buffer holds ${length} elements, where its ${shards.length} parameters take ${expected}`;
  throw new RestitchError("unsupported", reason, { tensor: shards[0].name });
}
