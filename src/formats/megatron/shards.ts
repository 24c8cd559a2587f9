// What one rank holds of a model, and how that is cut from global tensors and joined into them.
import { getOrInsert } from "../../collections.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import type { Stack } from "../../models/blocks/block.ts";
import { EMBEDDING } from "../../models/blocks/decoder.ts";
import { freezingArg } from "../../models/blocks/vision.ts";
import { formatShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import { type Cut, canCut, joinShards, shardOf } from "../../tensor/layouts/tensor-parallel.ts";
import { piecesIn, Tensor } from "../../tensor/tensor.ts";
import { mixedSaves } from "../mixed-steps.ts";
import type { Args } from "./args.ts";
import { isTrained, parseName } from "./descriptions.ts";
import { Modules } from "./modules.ts";
import { expertOf, genericName, layerOf, renumber } from "./names.ts";
import { countInStages, stageLengths } from "./pipeline.ts";
import type { Degrees, Rank } from "./ranks.ts";

/** One rank's part of a parameter. */
export interface Shard {
  /** The parameter's name in the global model. */
  readonly name: string;
  /** Its name on the rank. */
  readonly localName: string;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly count: number;
  /** Absent where the rank holds all of it. */
  readonly share?: { readonly cut: Cut; readonly rank: number; readonly ranks: number };
  /** Whether it is an expert that is kept apart from the dense parameters, in buffers and groups of its own. */
  readonly expertParallel: boolean;
  /** Whether it is an embedding that two pipeline ranks hold. */
  readonly ownBucket: boolean;
}

/** A rank's shards: a list for each model chunk, in registration order. */
export type Chunks = readonly (readonly Shard[])[];

export function keepsExpertsApart({ ep, etp, tp }: Degrees): boolean {
  return ep > 1 || etp !== tp;
}

/** All of a shard that does not depend on its size. `isCopied` says that a later stage holds the embedding too. */
export function placeShard(
  name: string,
  rank: Rank,
  degrees: Degrees,
  findCut: () => Cut | "replicated",
  isCopied: boolean,
): Pick<Shard, "share" | "expertParallel" | "ownBucket"> {
  const isExpert = expertOf(name) !== undefined;
  if (!isExpert && name.includes(".experts.") && degrees.ep > 1)
    throw new RestitchError("unsupported", "no rule says how expert parallelism cuts it", { tensor: name });
  const axis = isExpert ? "etp" : "tp";
  const cut = degrees[axis] > 1 ? findCut() : "replicated";
  return {
    share: cut === "replicated" ? undefined : { cut, rank: rank[axis], ranks: degrees[axis] },
    expertParallel: isExpert && keepsExpertsApart(degrees),
    ownBucket: isCopied && genericName(name) === EMBEDDING && degrees.pp > 1,
  };
}

/** Cuts a global model as `args` say, and gives the chunks of any rank. */
export function shardModel(weights: ReadonlyMap<string, Tensor>, args: Args): (rank: Rank) => Chunks {
  const { degrees } = args;
  const { pp, vpp, ep } = degrees;
  const modules = new Modules(weights, args);
  const { layers, embedding, outputLayer } = modules;
  const lengths = stageLengths(layers, pp, vpp, args.unevenness);
  if (!lengths) throw new RestitchError("invalid", `${layers} layers cannot be split over ${pp * vpp} pipeline stages`);
  const stageOfLayer = lengths.flatMap((length, stage) => Array<number>(length).fill(stage));
  const stages = lengths.map((): string[] => []);
  const lastStageOf = (stack?: Stack): number => {
    const [layout, symbol] = [args.unevenness.layout, stack?.layoutSymbol];
    const stated = layout && symbol ? countInStages(layout, symbol).findIndex(Boolean) : -1;
    return stated < 0 ? stages.length - 1 : stated;
  };
  for (const name of modules.inRegistrationOrder(args.flag("moe_grouped_gemm"))) {
    const stage = stages.length === 1 ? "first" : modules.stageOf(name);
    if (!stage)
      throw new RestitchError("unsupported", "it is not known which pipeline stage holds it", { tensor: name });
    if (stage === "split") stages[stageOfLayer[layerOf(name)?.index ?? 0]].push(name);
    else if (stage === "last-layer") stages[stageOfLayer.at(-1) ?? 0].push(name);
    else stages[stage === "first" ? 0 : lastStageOf(parseName(name).stack)].push(name);
  }
  const copier = modules.embeddingCopier;
  if (copier && lastStageOf(copier) > 0)
    stages[lastStageOf(copier)].unshift(...stages[0].filter((name) => genericName(name).startsWith("embedding.")));
  const tied = weights.has(embedding) && !weights.has(outputLayer);
  const expertsPerRank = modules.experts / ep;

  const shard = (name: string, localName: string, rank: Rank): Shard => {
    const { dtype, shape: globalShape } = weights.get(name) as Tensor;
    const place = placeShard(name, rank, degrees, () => modules.cutOf(name), tied || copier !== undefined);
    const { share } = place;
    if (share && !canCut(globalShape, share.cut, share.ranks)) {
      const reason = `shape ${formatShape(globalShape)} cannot be cut over ${share.ranks} ranks`;
      throw new RestitchError("invalid", reason, { tensor: name });
    }
    const shape = share ? globalShape.with(share.cut.axis, globalShape[share.cut.axis] / share.ranks) : globalShape;
    return { name, localName, dtype, shape, count: volume(shape), ...place };
  };
  return (rank) =>
    Array.from({ length: vpp }, (_, chunk) => {
      const stage = chunk * pp + rank.pp;
      const isHere = (expert?: number): boolean =>
        expert === undefined || Math.floor(expert / expertsPerRank) === rank.ep;
      const shiftOf = (name: string): number => (modules.stageOf(name) === "split" ? -stageOfLayer.indexOf(stage) : 0);
      const shards = stages[stage]
        .filter((name) => isHere(expertOf(name)))
        .map((name) => shard(name, renumber(name, shiftOf(name), -rank.ep * expertsPerRank), rank));
      const holdsCopy = tied && pp > 1 && stage === stages.length - 1;
      return holdsCopy ? [...shards, shard(embedding, outputLayer, rank)] : shards;
    });
}

/** Without the parameters that `args` freeze, which have no place in an optimizer's buffers. */
export function unfrozen(chunks: Chunks, args: Args): Shard[][] {
  return chunks.map((chunk) => chunk.filter(({ name }) => !args.flag(freezingArg(name) ?? "")));
}

/** The rank's part of a global weight, or of optimizer state in its shape. */
export function cutShard(tensor: Tensor, { share }: Shard): Tensor {
  return share ? shardOf(tensor, share.cut, share.rank, share.ranks) : tensor;
}

/** Collects ranks' parts into global tensors. Replicas stay, so that they can be compared. */
export class GlobalTensors {
  readonly #found = new Map<string, { share: Shard["share"]; parts: [rank: number, Tensor][] }>();

  has({ name, share }: Shard): boolean {
    return this.#found.get(name)?.parts.some(([rank]) => rank === (share?.rank ?? 0)) ?? false;
  }

  add(shard: Shard, tensor: Tensor): void {
    const found = getOrInsert(this.#found, shard.name, () => ({ share: shard.share, parts: [] }));
    found.parts.push([shard.share?.rank ?? 0, tensor]);
    const [[, first]] = found.parts;
    if (first.dtype !== tensor.dtype || !sameShape(first.shape, tensor.shape)) {
      const [a, b] = [first, tensor].map(({ dtype, shape }) => `${dtype} ${formatShape(shape)}`);
      throw mixedSaves(`one rank holds it as ${a}, and another as ${b}`, { tensor: shard.name });
    }
  }

  join(): Map<string, Tensor> {
    const tensors = new Map<string, Tensor>();
    for (const [name, { share, parts }] of this.#found) {
      const join = (): Tensor => (share ? joinShards(parts, share.cut, share.ranks) : overlay(parts));
      tensors.set(name, errorsAbout({ tensor: name }, join));
    }
    return tensors;
  }
}

function overlay(copies: readonly (readonly [number, Tensor])[]): Tensor {
  const [[, first]] = copies;
  const pieces = copies.flatMap(([, copy]) => piecesIn(copy));
  return copies.length > 1 ? new Tensor(first.dtype, first.shape, pieces) : first;
}

/** The same for optimizer state, by the name of the state. Its replicas may be cut unalike, so only the first stays. */
export class GlobalStates {
  readonly #states = new Map<string, GlobalTensors>();
  readonly #parameters = new Set<string>();

  add(shard: Shard, state: string, tensor: Tensor): void {
    const tensors = getOrInsert(this.#states, state, () => new GlobalTensors());
    this.#parameters.add(shard.name);
    if (!tensors.has(shard)) tensors.add(shard, tensor);
  }

  /** Throws if a trained parameter was given no state at all. */
  assertHas(shards: readonly Shard[]): void {
    const bare = shards.find(({ name }) => isTrained(name) && !this.#parameters.has(name));
    if (bare) throw new RestitchError("damaged", "no rank holds its state", { tensor: bare.name });
  }

  join(): Map<string, Map<string, Tensor>> {
    return new Map(Array.from(this.#states, ([state, tensors]) => [state, tensors.join()]));
  }
}
