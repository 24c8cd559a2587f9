// The forms that optimizer state takes in `torch_dist`: shaped as the model, or flat for each model-parallel rank.
import { getOrInsert } from "../../collections.ts";
import { entriesOf, itemsOf, lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, isTensorEntry } from "../../state/entry.ts";
import { MASTER } from "../../state/optimizer.ts";
import { formatShape, isShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import { concat, narrow, reshape } from "../../tensor/compose.ts";
import { isDType } from "../../tensor/dtype.ts";
import { permute } from "../../tensor/primitives.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Args } from "./args.ts";
import { type FlatBuffer, parseDistribOptim } from "./distrib-optim.ts";
import type { FoundOptimizer } from "./logical.ts";
import { Modules } from "./modules.ts";
import { expertOf } from "./names.ts";
import { savingRanks } from "./ranks.ts";
import { addFlat, holdsFp8 } from "./read-rank-optimizers.ts";
import { GlobalStates, keepsExpertsApart, type Shard, shardModel, unfrozen } from "./shards.ts";

const SHAPED = /^(?:chained_\d+\.)*optimizer\.state\.(\w+)\.(.+)$/;
const PER_RANK = /^((?:chained_\d+\.)*)optimizer\.distributed\.dp_group_idx_(\d+)\.(.+)$/;
const BUCKET = /^gbuf_idx_(\d+)\.dtype_\(?torch\.(\w+).*\.bucket_idx_(\d+)\.(\w+)$/;

export type Tensors = ReadonlyMap<string, Tensor>;

export interface DistOptimizerSource {
  readonly entries: readonly Entry[];
  /** The optimizer's part of the common state. */
  readonly saved: PyValue;
  readonly args: Args;
  readonly weights: Tensors;
  readonly storedWeights: Tensors;
  toLogical(stored: Tensors, args: Args, model: Tensors): Map<string, Tensor>;
}

export function isOptimizerKey(key: string): boolean {
  return /^(chained_\d+\.)*optimizer\./.test(key);
}

export function readDistOptimizer(source: DistOptimizerSource): FoundOptimizer {
  const { entries, args } = source;
  const saved = [source.saved];
  /** For each chained optimizer and each of its groups of ranks, the entries by the rest of their names. */
  const perRank = new Map<string, Map<string, Entry>[]>();
  const shaped = new Map<string, Map<string, Tensor>>();
  for (const entry of entries) {
    if (entry.damage) throw entry.damage;
    const [, chain, group, rest] = PER_RANK.exec(entry.name) ?? [];
    const [, stored, key] = SHAPED.exec(entry.name) ?? [];
    if (rest !== undefined) {
      const groups = getOrInsert(perRank, chain, () => []);
      groups[Number(group)] = (groups[Number(group)] ?? new Map()).set(rest, entry);
      const setting = /^(optimizer|grad_scaler)\//.exec(rest)?.[1];
      if (setting) saved.push(new Map([[setting, lookup(entry.value, 0) ?? null]]));
      continue;
    }
    const weight = source.storedWeights.get(key);
    if (!weight || !isTensorEntry(entry))
      throw new RestitchError("unsupported", "it belongs to no weight of the model", { tensor: entry.name });
    const state = stored === "fp32_param" ? MASTER : stored;
    shaped.set(state, (shaped.get(state) ?? new Map()).set(key, unblock(entry.value, weight.shape, entry.name)));
  }

  const states = new Map(Array.from(shaped, ([state, own]) => [state, source.toLogical(own, args, source.weights)]));
  const chain = [...perRank].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, groups]) => groups.map(buffersOf));
  const isShaped = ({ name }: Shard): boolean => [...states.values()].some((own) => own.has(name));
  for (const [state, own] of chain.length > 0 ? nameFlatState(chain, source, isShaped) : [])
    states.set(state, new Map([...(states.get(state) ?? []), ...own]));
  const hasFp8 = args.flag("fp8_param_gather") || chain.some((groups) => groups.some(holdsFp8));
  return { states, saved, hasFp8 };
}

/** Megatron 0.12 stores a grid of equal blocks, each flattened, so `[2, 4, 1, 120]` can stand for `[2, 40, 12]`. */
function unblock(tensor: Tensor, shape: Shape, name: string): Tensor {
  if (sameShape(tensor.shape, shape)) return tensor;
  const grid = tensor.shape.slice(0, -1);
  const block = shape.map((length, axis) => length / grid[axis]);
  if (grid.length !== shape.length || !isShape(block) || volume(shape) !== tensor.count) {
    const reason = `it has shape ${formatShape(tensor.shape)}, and its weight ${formatShape(shape)}`;
    throw new RestitchError("damaged", reason, { tensor: name });
  }
  const interleaved = shape.flatMap((_, axis) => [axis, shape.length + axis]);
  return reshape(permute(reshape(tensor, [...grid, ...block]), interleaved), shape);
}

/** One group of ranks' buffers, stored bucket by bucket or as one object. */
function buffersOf(entries: ReadonlyMap<string, Entry>): FlatBuffer[] {
  const object = (key: string): PyValue | undefined => lookup(entries.get(`${key}/shard_0_1`)?.value, 0);
  const gathered = object("param_state");
  if (gathered) return parseDistribOptim(gathered)[0] ?? [];

  const buffers: { dtype: string; states: Map<string, Tensor[]> }[] = [];
  for (const [name, entry] of entries) {
    const [, index, dtype, bucket, state] = BUCKET.exec(name) ?? [];
    if (state === undefined || state === "step" || !isTensorEntry(entry)) continue;
    buffers[Number(index)] ??= { dtype, states: new Map() };
    const { states } = buffers[Number(index)];
    const buckets = states.get(state) ?? [];
    buckets[Number(bucket)] = entry.value;
    states.set(state, buckets);
  }
  return Array.from(buffers, (buffer, index) => {
    const lengths = itemsOf([...(entriesOf(lookup(object("per_bucket_numel_unpadded"), index))?.values() ?? [])][0]);
    if (!buffer || !isShape(lengths)) throw new RestitchError("damaged", `buffer ${index} or its lengths are missing`);
    const join = (state: string, buckets: Tensor[]): Tensor => {
      const unpadded = (lengths as Shape).map((length, at) => {
        if (buckets[at]) return narrow(buckets[at], 0, 0, length);
        throw new RestitchError("damaged", `bucket ${at} of buffer ${index} has no ${state}`);
      });
      return concat(unpadded, 0);
    };
    return {
      parameterDType: isDType(buffer.dtype) ? buffer.dtype : undefined,
      gradientDType: undefined,
      states: new Map(Array.from(buffer.states, ([state, buckets]) => [state, join(state, buckets)])),
      bucketLengths: lengths,
    };
  });
}

function nameFlatState(
  chain: readonly (readonly FlatBuffer[][])[],
  { args, weights }: DistOptimizerSource,
  isShaped: (shard: Shard) => boolean,
): Map<string, Map<string, Tensor>> {
  new Modules(weights, args).assertOrderKnown();
  const { degrees } = args;
  const hasExperts = keepsExpertsApart(degrees) && [...weights.keys()].some((name) => expertOf(name) !== undefined);
  const [dense, experts] = hasExperts && chain.length > 1 ? [chain.slice(0, -1), chain.at(-1)] : [chain];
  const chunksOf = shardModel(weights, args);
  const states = new GlobalStates();
  const seen = new Set<number>();
  for (const rank of savingRanks(degrees)) {
    const chunks = unfrozen(chunksOf(rank), args);
    if (rank.dp === 0) {
      const buffers = dense.flatMap((groups) => groups[rank.pp * degrees.tp + rank.tp] ?? []);
      addFlat(buffers, chunks, rank, args, (shard) => !shard.expertParallel && !isShaped(shard), states);
    }
    const group = (rank.pp * degrees.ep + rank.ep) * degrees.etp + rank.etp;
    if (experts && !seen.has(group))
      addFlat(experts[group] ?? [], chunks, rank, args, (shard) => shard.expertParallel && !isShaped(shard), states);
    seen.add(group);
    states.assertHas(chunks.flat().filter((shard) => !isShaped(shard)));
  }
  return states.join();
}
