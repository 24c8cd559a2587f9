// Between a live distributed optimizer and its entry in `distrib_optim.pt`.
import { groupBy } from "../../collections.ts";
import type { PyDict, PyValue } from "../../encodings/pickle/values.ts";
import type { Slot } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { Args } from "../../formats/megatron/args.ts";
import { coalesce } from "../../formats/megatron/buckets.ts";
import { nameBuffers, planBuffers } from "../../formats/megatron/buffers.ts";
import { type FlatBuffer, formatBuffers } from "../../formats/megatron/distrib-optim.ts";
import { holdsFp8 } from "../../formats/megatron/read-rank-optimizers.ts";
import type { Shard } from "../../formats/megatron/shards.ts";
import { JoinedTensor } from "../../formats/torch/write.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import { volume } from "../../tensor/box.ts";
import { narrow, reshape } from "../../tensor/compose.ts";
import { type Tensor, tensorOver } from "../../tensor/tensor.ts";
import type { FlatState } from "./flat-state.ts";
import { formatNames, type NamedState, parseNames } from "./naming.ts";
import { bufferDType, type MegatronParameter } from "./parameters.ts";
import type { RemoteMemory } from "./remote-memory.ts";

/** Gives the memory to save for an array: the array, or a copy of it. */
export type MemoryOf = (array: MemoryRange) => MemoryRange;

/** What all ranks of an optimizer must agree on for their slices to fit together. */
export function flatLayoutOf({ parameters, options: { group, paramGroups, gradScaler, ...rules } }: FlatState): string {
  return JSON.stringify([parameters.map((it) => [it.name, it.shape, it.dtype, it.chunk ?? 0, !it.tied]), rules]);
}

/** The fields of `args` from which a reader works out the buffers. */
export function flatArgsOf({ parameters, options }: FlatState): Record<string, PyValue> {
  const isBucketed = Number.isFinite(options.bucketSize);
  return {
    use_distributed_optimizer: true,
    fp8_param_gather: parameters.some((parameter) => bufferDType(parameter) === "uint8"),
    accumulate_allreduce_grads_in_fp32: options.gradientDType === "float32",
    overlap_grad_reduce: isBucketed,
    ddp_bucket_size: isBucketed ? options.bucketSize : null,
    overlap_param_gather_with_optimizer_step: false,
    ddp_num_buckets: null,
  };
}

/** Shares this rank's slices. Rank 0 gets the entry, whose arrays are read from the ranks as it is written. */
export function gatherBuffers(optimizer: FlatState, remote: RemoteMemory, memoryOf: MemoryOf): PyDict | null {
  const { group, states, gradientDType } = optimizer.options;
  const buffers = Array.from(groupBy(optimizer.buckets, ({ buffer }) => buffer).values(), (buckets): FlatBuffer => {
    const arrays = Object.entries(states).map(([name, dtype]) => {
      const parts = buckets.flatMap(({ slice: { [name]: slice }, length }) =>
        remote.share(memoryOf(slice)).flatMap((bytes, rank): Slot[] => {
          const count = Math.min(slice.length, length - rank * slice.length);
          const source = { kind: "stored", dtype, bytes, position: 0, length: bytes.size } as const;
          return count > 0 ? [{ name, tensor: tensorOver(source, [count]) }] : [];
        }),
      );
      return [name, new JoinedTensor(dtype, parts)] as const;
    });
    const parameters = coalesce(buckets).members.map(({ parameter, start }) => ({ ...parameter, at: start }));
    const names = formatNames({ parameters });
    return { parameterDType: bufferDType(parameters[0]), gradientDType, states: new Map(arrays), names };
  });
  return group.rank === 0 ? formatBuffers(buffers) : null;
}

/**
 * Cuts stored buffers into parameters. That is also the upgrade of the legacy form and the split or merge of FP8
 * buffers, since the state then goes by name. `saved` are the `args` of the job that wrote them, as far as known.
 */
export function nameFlatState(
  buffers: readonly FlatBuffer[],
  optimizer: FlatState,
  saved: { args: Args; pp: number } = { args: new Args(), pp: 0 },
): NamedState[] {
  if (buffers.every(({ names }) => names !== undefined)) return buffers.flatMap(cutByRecord);
  const { parameters, options } = optimizer;
  const chunks: Shard[][] = [];
  const found = new Map<Shard, NamedState & { states: Map<string, Tensor> }>();
  for (const parameter of parameters) {
    const shard = asShard(parameter);
    while (chunks.length <= (parameter.chunk ?? 0)) chunks.push([]);
    chunks[parameter.chunk ?? 0].push(shard);
    found.set(shard, { parameter, states: new Map(), inferred: true });
  }
  const fp16 = parameters.some(({ dtype }) => dtype === "float16");
  const args = saved.args.withDefaults({ ...flatArgsOf(optimizer), fp16, data_parallel_size: options.group.size });
  const plans = planBuffers(chunks, saved, args, { takes: () => true, splitsFp8: holdsFp8(buffers) });
  for (const [shard, state, tensor] of nameBuffers(buffers, plans)) found.get(shard)?.states.set(state, tensor);
  return [...found.values()];
}

function asShard({ name, shape, dtype, tied = false, expertParallel = false }: MegatronParameter): Shard {
  return { name, localName: name, dtype, shape, count: volume(shape), expertParallel, ownBucket: tied };
}

function cutByRecord({ names, states: arrays }: FlatBuffer): NamedState[] {
  return parseNames(names ?? null).parameters.map((parameter) => {
    const { name, shape, at } = parameter;
    const cut = ([state, array]: [string, Tensor]): [string, Tensor] => {
      if (at + volume(shape) > array.count)
        throw new RestitchError("damaged", `its ${state} lies beyond the end of its buffer`, { tensor: name });
      return [state, reshape(narrow(array, 0, at, volume(shape)), shape)];
    };
    return { parameter, states: new Map(Array.from(arrays, cut)), inferred: false };
  });
}
