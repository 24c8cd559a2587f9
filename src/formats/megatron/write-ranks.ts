// Writes Megatron's `torch` format: a folder for each model-parallel rank, with its optimizer's files.

import { call, dict, type PyDict, PyGlobal, type PyValue } from "../../encodings/pickle/values.ts";
import type { OutputFile, Slot } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { MASTER } from "../../state/optimizer.ts";
import { scalarTensor } from "../../state/scalars.ts";
import { zeros } from "../../storage/zeros.ts";
import { copyOf, type Tensor } from "../../tensor/tensor.ts";
import { JoinedTensor, torchArchive } from "../torch/write.ts";
import type { Writer } from "../writer.ts";
import { coalesce, layOutBuckets } from "./buckets.ts";
import { type BufferPlan, planBuffers } from "./buffers.ts";
import type { ChainedOptimizer } from "./chain.ts";
import { DISTRIB_OPTIM_FILE, type FlatBuffer, formatBuffers } from "./distrib-optim.ts";
import { MODEL_FILE } from "./files.ts";
import { assignToGroups } from "./groups.ts";
import { chained, formatIndexedState, layerWiseFileName } from "./indexed-optim.ts";
import { type Job, prepareJob } from "./job.ts";
import type { JobOptimizer } from "./job-optimizer.ts";
import { groupExpert } from "./names.ts";
import { ownedParameters } from "./ownership.ts";
import { allRanks, expertDataParallelism, type Rank, rankFolderName, savingRanks } from "./ranks.ts";
import { type Chunks, cutShard, type Shard, shardModel } from "./shards.ts";

const ORDERED_DICT = new PyGlobal("collections", "OrderedDict");

export const writeMegatronTorch: Writer = async (snapshot, context) => {
  const job = await prepareJob(snapshot, context, "torch");
  const { args, optimizer } = job;
  const isLayerWise = optimizer && args.isLayerWise;
  if (optimizer) job.modules.assertOrderKnown();
  if (isLayerWise && (args.number("context_parallel_size") ?? 1) > 1) {
    throw new RestitchError("unsupported", "context-parallel ranks would share each layer-wise file", {
      hint: `Write ${option("to", "megatron")} instead`,
    });
  }
  const chunksOf = shardModel(job.weights, args);
  const writerOf = (rank: Rank): RankWriter => new RankWriter(job, rank, chunksOf(rank));
  return job.output([
    ...(isLayerWise ? allRanks(args.degrees).map((rank) => writerOf(rank).layerWiseFile(optimizer)) : []),
    ...savingRanks(args.degrees).flatMap((rank) => writerOf(rank).files()),
  ]);
};

class RankWriter {
  readonly #job: Job;
  readonly #rank: Rank;
  readonly #chunks: Chunks;
  /** What errors should call each tensor. */
  readonly #names = new Map<Tensor, string>();

  constructor(job: Job, rank: Rank, chunks: Chunks) {
    this.#job = job;
    this.#rank = rank;
    this.#chunks = chunks;
  }

  files(): OutputFile[] {
    const { common, optimizer, rngOf } = this.#job;
    const state = new Map(common);
    for (const [index, chunk] of this.#chunks.entries())
      state.set(this.#chunks.length > 1 ? `model${index}` : "model", this.#model(chunk));
    if (rngOf) state.set("rng_state", rngOf(this.#rank));
    if (!optimizer) return [this.#file(MODEL_FILE, state)];
    if (!optimizer.chain[0].distributed)
      return [this.#file(MODEL_FILE, state.set("optimizer", this.#indexed(optimizer)))];

    const settings = optimizer.chain.map(({ groups }) =>
      withScaler(dict({ optimizer: dict({ param_groups: [...groups] }) }), optimizer),
    );
    const flat = optimizer.chain.map((each) => this.#flat(each, optimizer));
    return [
      this.#file(DISTRIB_OPTIM_FILE, chained(flat)),
      this.#file(MODEL_FILE, state.set("optimizer", chained(settings))),
    ];
  }

  layerWiseFile(optimizer: JobOptimizer): OutputFile {
    return this.#file(layerWiseFileName(this.#rank.dp), this.#indexed(optimizer));
  }

  #file(name: string, value: PyValue): OutputFile {
    const segments = torchArchive(value, (tensor) => this.#names.get(tensor) ?? name);
    return { name: `${rankFolderName(this.#rank, this.#job.args.degrees)}/${name}`, segments };
  }

  #cut(source: Tensor, shard: Shard, name: string): Tensor {
    const part = cutShard(source, shard);
    // A plain tensor, whatever wrapped it in the source.
    const tensor = copyOf(part);
    this.#names.set(tensor, name);
    return tensor;
  }

  #model(chunk: readonly Shard[]): PyValue {
    const { weights, extraStates, args, modules } = this.#job;
    const isGrouped = args.flag("moe_grouped_gemm");
    const model = call(ORDERED_DICT);
    model.entries = new Map();
    const names = chunk.map(({ name, localName }) => (localName === modules.outputLayer ? localName : name));
    const stateful = new Set(modules.withExtraState(names, false));
    const moduleOf = (name: string): string => name.slice(0, name.lastIndexOf("."));
    for (const [at, shard] of chunk.entries()) {
      const name = isGrouped ? groupExpert(shard.localName) : shard.localName;
      model.entries.set(name, this.#cut(weights.get(shard.name) as Tensor, shard, shard.name));
      const extra = extraStates.get(`${moduleOf(isGrouped ? groupExpert(shard.name) : shard.name)}._extra_state`);
      if (extra !== undefined || stateful.has(moduleOf(names[at])))
        model.entries.set(`${moduleOf(name)}._extra_state`, extra ?? null);
    }
    return model;
  }

  #statesOf(shard: Shard, { states }: JobOptimizer): Map<string, Tensor> {
    const own = [...(states.get(shard.name) ?? [])];
    return new Map(own.map(([state, it]) => [state, this.#cut(it, shard, `optimizer.state.${shard.name}.${state}`)]));
  }

  /** Entire parameters by index: all of the rank's, or under a layer-wise optimizer those it owns. */
  #indexed(optimizer: JobOptimizer): PyValue {
    const { args } = this.#job;
    const trained = this.#chunks.flat().filter(({ name }) => optimizer.states.has(name));
    const allGroups = optimizer.chain.flatMap(({ groups }) => groups);
    const members = assignToGroups(trained, allGroups, args);
    const dense = { rank: this.#rank.dp, ranks: args.degrees.dp };
    const expert = { rank: this.#rank.expertDp, ranks: expertDataParallelism(args.degrees) };
    const waiting = args.isLayerWise ? ownedParameters(members, dense, expert) : members;
    const optimizers = optimizer.chain.map(({ groups, stepOfParameters }) => {
      const statesOf = (shard: Shard): Map<string, Tensor> => {
        const states = this.#statesOf(shard, optimizer);
        if (shard.dtype === "float32") states.delete(MASTER);
        return stepOfParameters === undefined ? states : new Map([["step", scalarTensor(stepOfParameters)], ...states]);
      };
      const filled = groups.map((options) => ({ options, members: (waiting.shift() ?? []).map(statesOf) }));
      return withScaler(formatIndexedState(filled, args.flag("bf16") || args.flag("fp16")), optimizer);
    });
    return chained(optimizers);
  }

  /** Only the first of the ranks that share a buffer saves it. */
  #flat({ names, groups }: ChainedOptimizer, optimizer: JobOptimizer): PyDict | null {
    const { args } = this.#job;
    if ((groups[0].get("is_expert_parallel") ? this.#rank.expertDp : this.#rank.dp) !== 0) return null;
    const choice = { takes: ({ name }: Shard) => names.has(name), splitsFp8: args.flag("fp8_param_gather") };
    return formatBuffers(
      planBuffers(this.#chunks, this.#rank, args, choice).map((plan) => this.#buffer(plan, optimizer)),
    );
  }

  #buffer({ dtype, shards, rules }: BufferPlan, optimizer: JobOptimizer): FlatBuffer {
    const { length, members } = coalesce(layOutBuckets(shards, rules));
    const states = members.map(({ parameter }) => this.#statesOf(parameter, optimizer));
    const join = (state: string, stateType: Tensor["dtype"]): Tensor => {
      const parts = members.flatMap(({ parameter, start }, at): Slot[] => {
        const tensor = states[at].get(state) as Tensor;
        const gap = (members[at + 1]?.start ?? length) - start - parameter.count;
        const name = this.#names.get(tensor) ?? state;
        return [{ name, tensor }, ...(gap > 0 ? [{ name, tensor: zeros(stateType, [gap]) }] : [])];
      });
      return new JoinedTensor(stateType, parts);
    };
    const { args } = this.#job;
    const reducesInFloat32 = args.get("accumulate_allreduce_grads_in_fp32") ?? !args.flag("fp16");
    return {
      parameterDType: dtype,
      gradientDType: reducesInFloat32 ? "float32" : dtype === "uint8" ? "bfloat16" : dtype,
      states: new Map(Array.from(states[0], ([state, first]) => [state, join(state, first.dtype)])),
    };
  }
}

function withScaler(state: PyDict, { scaler }: JobOptimizer): PyDict {
  return scaler ? state.set("grad_scaler", scaler) : state;
}
