// Writes `torch_dist`, with optimizer state in the model's shape: the one form that Megatron loads at any layout.
import { getOrInsert } from "../../collections.ts";
import { dict, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { MASTER } from "../../state/optimizer.ts";
import { scalarTensor } from "../../state/scalars.ts";
import { formatShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import { reshape, split } from "../../tensor/compose.ts";
import { shardLengths } from "../../tensor/layouts/rows.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { dataFileName, dcpDataFile, dcpIndexFile, type Item } from "../dcp/write.ts";
import { torchArchive } from "../torch/write.ts";
import type { Writer } from "../writer.ts";
import type { ChainedOptimizer } from "./chain.ts";
import { keyOf, objectName } from "./dist-keys.ts";
import { COMMON_FILE, METADATA_FILE } from "./files.ts";
import { type Job, prepareJob } from "./job.ts";
import { expertOf, layerOf } from "./names.ts";
import { savingRanks } from "./ranks.ts";

const METADATA = {
  sharded_backend: "torch_dist",
  sharded_backend_version: 1,
  common_backend: "torch",
  common_backend_version: 1,
};
const SHARDING_TYPE = "fully_reshardable";
/** Threads write a file each, and Megatron too writes two for each rank. */
const FILES_PER_RANK = 2;
/** A loading rank reads every item it needs a part of, so large tensors are cut. Small ones are not worth it. */
const MIN_CUT_BYTES = 2 ** 20;

/** Where a parameter lies in what is stored: its key, its index on the leading axes, and their lengths. */
type Locate = (name: string) => { key: string; index: number[]; grid: number[] };

export const writeMegatron: Writer = async (snapshot, context) => {
  const job = await prepareJob(snapshot, context, "torch_dist");
  const { tp, pp } = job.args.degrees;
  const locate = locator(job);
  assertStackable(job.weights, locate);

  const shares = Array.from({ length: tp * pp * FILES_PER_RANK }, () => ({ bytes: 0, items: [] as Item[] }));
  for (const [prefix, name, tensor] of tensorsOf(job)) {
    const { key, ...place } = locate(name);
    const sections = job.modules.splitSections(name, tensor);
    const chunks = sections.flatMap(([suffix, part]) => chunksOf({ key: prefix + key + suffix, ...place }, part, tp));
    for (const item of chunks) {
      const emptiest = shares.reduce((best, share) => (share.bytes < best.bytes ? share : best));
      emptiest.items.push(item);
      emptiest.bytes += (item.value as Tensor).byteLength;
    }
  }
  shares[0].items = [...objectsOf([...extraStatesOf(job, locate), ...rngStatesOf(job)]), ...shares[0].items];
  const dataFiles = shares
    .filter(({ items }) => items.length > 0)
    .map(({ items }, at) => dcpDataFile(dataFileName(Math.floor(at / FILES_PER_RANK), at % FILES_PER_RANK), items));
  return job.output([
    ...dataFiles.map(({ file }) => file),
    { name: COMMON_FILE, segments: torchArchive(commonState(job), () => COMMON_FILE) },
    dcpIndexFile(dataFiles.map(({ index }) => index)),
    textFile(METADATA_FILE, JSON.stringify(METADATA)),
  ]);
};

function locator({ modules }: Job): Locate {
  return (name) => {
    const stacks = modules.isStacked(name);
    const { layers = 0, experts = 0 } = modules.stacks.get(layerOf(name)?.stack ?? "") ?? {};
    const grid = [...(stacks ? [layers] : []), ...(expertOf(name) !== undefined ? [experts] : [])];
    return { ...keyOf(modules.storedName(name), stacks), grid };
  };
}

function assertStackable(weights: Job["weights"], locate: Locate): void {
  const stacks = new Map<string, { first: Tensor; missing: number }>();
  for (const [name, tensor] of weights) {
    const { key, grid } = locate(name);
    const stack = getOrInsert(stacks, key, () => ({ first: tensor, missing: volume(grid) }));
    stack.missing--;
    if (tensor.dtype === stack.first.dtype && sameShape(tensor.shape, stack.first.shape)) continue;
    const reason = `it is ${tensor.dtype} ${formatShape(tensor.shape)}, unlike the others that Megatron stacks as ${key}`;
    throw new RestitchError("invalid", reason, { tensor: name });
  }
  for (const [key, { missing }] of stacks) {
    const reason = `Megatron stacks it, and ${missing} layers or experts lack it`;
    if (missing > 0) throw new RestitchError("invalid", reason, { tensor: key });
  }
}

function* tensorsOf({ weights, optimizer }: Job): Generator<[prefix: string, name: string, Tensor]> {
  for (const [name, weight] of weights) {
    yield ["", name, weight];
    const distributed = optimizer?.chain.find(({ names }) => names.has(name))?.distributed;
    for (const [state, tensor] of optimizer?.states.get(name) ?? []) {
      if (state !== MASTER || distributed) yield [`optimizer.state.${state}.`, name, tensor];
      else if (weight.dtype !== "float32") yield ["optimizer.state.fp32_param.", name, tensor];
    }
  }
}

/** Cuts by rows only, because rows are read and written in long runs whatever the source's layout. */
function chunksOf({ key: name, index, grid }: ReturnType<Locate>, tensor: Tensor, tp: number): Item[] {
  const isCut = tensor.byteLength >= MIN_CUT_BYTES;
  const lengths = isCut ? shardLengths(tensor.shape[0], tp).filter((length) => length > 0) : [];
  const globalShape: Shape = [...grid, ...tensor.shape];
  return (isCut ? split(tensor, 0, lengths) : [tensor]).map((part, at) => ({
    kind: "chunk",
    name,
    path: [name],
    value: reshape(part, [...grid.map(() => 1), ...part.shape]),
    offset: [...index, ...part.shape.map((_, axis) => (axis === 0 && isCut ? at * lengths[0] : 0))],
    globalShape,
  }));
}

function objectsOf(values: readonly [string, PyValue][]): Item[] {
  return Array.from(new Map(values), ([name, value]) => ({ kind: "object", name, path: [name], value: [value] }));
}

/** Megatron fails on a missing `_extra_state`, and passes over one that it does not want. */
function extraStatesOf({ weights, extraStates, modules }: Job, locate: Locate): [string, PyValue][] {
  const blanks = modules
    .withExtraState([...weights.keys()], true)
    .map((module) => [`${module}._extra_state`, null] as const);
  return [...blanks, ...extraStates].map(([name, value]) => {
    const { key, index, grid } = locate(name);
    return [objectName(key, index, grid), value];
  });
}

function rngStatesOf({ args, rngOf }: Job): [string, PyValue][] {
  const { pp, tp } = args.degrees;
  if (!rngOf) return [];
  return savingRanks(args.degrees).map((rank) => [objectName("rng_state", [rank.pp, rank.tp], [pp, tp]), rngOf(rank)]);
}

function commonState(job: Job): PyDict {
  const content = { singleton_local_shards: false, chained_optim_avoid_prefix: true };
  const common = new Map(job.common);
  common.set("content_metadata", dict({ distrib_optim_sharding_type: SHARDING_TYPE, ...content }));
  const optimizers = job.optimizer?.chain.map((each) => optimizerState(each, job)) ?? [];
  if (optimizers.length > 0)
    common.set("optimizer", optimizers.length === 1 ? optimizers[0] : new Map(optimizers.entries()));
  return common;
}

function optimizerState({ distributed, groups, stepOfParameters }: ChainedOptimizer, { args, optimizer }: Job): PyDict {
  const inner = dict({ param_groups: [...groups] });
  if (stepOfParameters) inner.set("state", dict({ common_step: scalarTensor(stepOfParameters) }));
  if (!distributed && !args.flag("bf16") && !args.flag("fp16")) return inner;
  return dict({
    optimizer: inner,
    ...(optimizer?.scaler && { grad_scaler: optimizer.scaler }),
    ...(distributed && { param_state_sharding_type: SHARDING_TYPE }),
  });
}
