// One model's parameters, looked up in the blocks: their cut, spelling, order and stage.
import { RestitchError } from "../../errors.ts";
import type { Stack } from "../../models/blocks/block.ts";
import { decoderStack, EMBEDDING, OUTPUT_LAYER } from "../../models/blocks/decoder.ts";
import type { Sharding, Spec } from "../../models/blocks/module.ts";
import { MODEL_PARTS, STACKS } from "../../models/blocks/registry.ts";
import { LANGUAGE_MODEL } from "../../models/blocks/vision.ts";
import { option } from "../../option-names.ts";
import type { Shape } from "../../tensor/box.ts";
import { concat, split } from "../../tensor/compose.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Args } from "./args.ts";
import { byConvention, type Description, type ParsedName, parseName } from "./descriptions.ts";
import { countStacks, expertOf } from "./names.ts";

type Found = ParsedName & { readonly description?: Description };

export const withoutOptimizer = (): string => `Pass ${option("weightsOnly")} to go without the optimizer state`;

export class Modules {
  readonly stacks: ReturnType<typeof countStacks>;
  /** The layers of the decoder, or else of the deepest stack. */
  readonly layers: number;
  readonly experts: number;
  readonly embedding: string;
  readonly outputLayer: string;
  /** As `args` say, or else as the norms are named. */
  readonly spec: Spec;
  readonly #weights: ReadonlyMap<string, { readonly shape: Shape }>;
  readonly #args: Args;
  /** How many of a layer's parameters each block describes. */
  readonly #matches = new Map<string, number>();
  /** The layers whose norms the local spec stores under their fused names. */
  readonly #storesNormsFused = new Set<string>();
  /** The layers that have a parameter that no block describes. */
  readonly #partlyKnown = new Set<string>();

  /** `weights` may be the model's, or one rank's. */
  constructor(weights: ReadonlyMap<string, { readonly shape: Shape }>, args: Args) {
    [this.#weights, this.#args] = [weights, args];
    const names = [...weights.keys()];
    for (const { prefix, candidates } of names.map(parseName)) {
      if (candidates.length === 0) this.#partlyKnown.add(prefix);
      for (const { block, module } of candidates) {
        this.#matches.set(prefix + block?.name, (this.#matches.get(prefix + block?.name) ?? 0) + 1);
        if (module.storesNormsFused) this.#storesNormsFused.add(prefix);
      }
    }
    this.stacks = countStacks(names);
    const most = (what: "layers" | "experts"): number =>
      Math.max(0, ...[...this.stacks.values()].map((it) => it[what]));
    this.layers = this.stacks.get(decoderStack.name)?.layers ?? most("layers");
    this.experts = most("experts");
    const root = names.some((name) => name.startsWith(LANGUAGE_MODEL)) ? LANGUAGE_MODEL : "";
    [this.embedding, this.outputLayer] = [root + EMBEDDING, root + OUTPUT_LAYER];
    const stated = args.get("transformer_impl");
    const isUnfusedNorm = (name: string): boolean =>
      !name.includes(".layer_norm_") && this.respell(name, "te").includes(".layer_norm_");
    const isLocal = stated ? stated === "local" : names.some(isUnfusedNorm);
    this.spec = isLocal ? "local" : "te";
  }

  /** Where blocks share a name, it belongs to the one that describes the most of its layer. */
  #find(name: string): Found {
    const parsed = parseName(name);
    const matches = ({ block }: Description): number => this.#matches.get(parsed.prefix + block?.name) ?? 0;
    return { description: parsed.candidates.toSorted((a, b) => matches(b) - matches(a))[0], ...parsed };
  }

  /** The first parameter in a layer that no block describes. */
  findUndescribed(): string | undefined {
    return [...this.#weights.keys()].find((name) => {
      const { layer, candidates } = parseName(name);
      return layer && candidates.length === 0;
    });
  }

  /** `undefined` where it is not known. */
  findCut(name: string): Sharding | undefined {
    const cut = (this.#find(name).description ?? byConvention(name))?.parameter.cut;
    if (typeof cut !== "function") return cut;
    const [own, parent] = [/[^.]+$/, /[^.]+\.[^.]+$/].map((end) => name.replace(end, ""));
    const shapeOf = (other: string): Shape | undefined =>
      (this.#weights.get(parent + other) ?? this.#weights.get(own + other))?.shape;
    return cut({ spec: this.spec, args: this.#args, shape: this.#weights.get(name)?.shape ?? [], shapeOf });
  }

  /** The arg that counts the heads or groups by which it is cut. */
  dividedBy(name: string): string | undefined {
    return this.#find(name).description?.parameter.dividedBy;
  }

  cutOf(name: string): Sharding {
    const cut = this.findCut(name);
    if (cut) return cut;
    throw new RestitchError("unsupported", "it is not known how tensor parallelism cuts it", {
      tensor: name,
      hint: "The torch_dist format holds global tensors, and does not need that",
    });
  }

  /** Its name in a model of this spec, from any spelling. */
  respell(name: string, spec: Spec): string {
    const { prefix, storedPrefix, rest, description } = this.#find(name);
    if (!description || expertOf(name) !== undefined) return prefix + rest;
    const { module, leaf } = description;
    // A variant of a block, such as latent attention with an indexer, may keep its norms apart under either spec.
    if (module.fusedInto && this.#partlyKnown.has(prefix) && !this.#storesNormsFused.has(prefix)) return prefix + rest;
    const fuses = [prefix, storedPrefix].some((start) => this.#weights.has(`${start}${module.fusedInto}.weight`));
    return prefix + (spec === "te" && fuses ? `${module.fusedInto}.layer_norm_${leaf}` : `${module.name}.${leaf}`);
  }

  /** Its name in `torch_dist`, before layers and experts are stacked. */
  storedName(name: string): string {
    const { prefix, storedPrefix, rest, description } = this.#find(name);
    if (!description) return storedPrefix + rest;
    const { module, leaf, parameter } = description;
    if (module.fusedInto && this.spec === "local" && this.#storesNormsFused.has(prefix))
      return `${storedPrefix}${module.fusedInto}.layer_norm_${leaf}`;
    return storedPrefix + (parameter.storedAs ? rest.slice(0, -leaf.length) + parameter.storedAs : rest);
  }

  /** Whether `torch_dist` stacks the layers of its stack. Any block of transformer layers does so by default. */
  isStacked(name: string): boolean {
    const { layer, stack } = parseName(name);
    return stack ? stack.isStacked(this.#args) : /(^|\.)(de|en)coder$/.test(layer?.stack ?? "");
  }

  /** What `torch_dist` stores of a weight, or of state in its shape, each with the end of its key. */
  splitSections(name: string, tensor: Tensor): [suffix: string, Tensor][] {
    const sections = this.#find(name).description?.parameter.sections;
    const cut = sections && this.cutOf(name);
    if (!sections || typeof cut !== "object") return [["", tensor]];
    const unit = tensor.shape[0] / cut.parts.reduce((sum, part) => sum + part);
    const lengths = cut.parts.map((part) => Math.round(part * unit));
    return split(tensor, 0, lengths).map((section, at) => [`.${sections[at]}`, section]);
  }

  /** The stack, if it has one, whose stage holds a copy of the embedding. */
  get embeddingCopier(): Stack | undefined {
    return STACKS.find(({ name, copiesEmbedding }) => copiesEmbedding && this.stacks.has(name));
  }

  stageOf(name: string): Stack["stage"] | "last-layer" | undefined {
    const { layer, stack, description } = this.#find(name);
    if (layer || !description) return stack?.stage;
    const part = MODEL_PARTS[description.order[0]];
    // Megatron asks only whether the count is set, so 0 counts too.
    const hasMtp = this.embeddingCopier !== undefined || this.#args.number("mtp_num_layers") === 0;
    return hasMtp && "precedesMtp" in part && part.precedesMtp ? "last-layer" : part.stage;
  }

  /** The modules that save an `_extra_state`. `mayHaveTe` counts those that do so if Transformer Engine is installed. */
  withExtraState(names: readonly string[], mayHaveTe: boolean): string[] {
    const saves = (when?: string): boolean =>
      when !== undefined && (when === "always" || this.spec === "te" || (when === "te-installed" && mayHaveTe));
    const [own, companions]: string[][] = [[], []];
    for (const name of names.filter((it) => it.endsWith(".weight"))) {
      const { prefix, description } = this.#find(name);
      if (saves((description ?? byConvention(name))?.module.extraState)) own.push(name.slice(0, -".weight".length));
      for (const other of description?.block?.modules ?? [])
        if (other.accompanies === description?.module.name && saves(other.extraState))
          companions.push(prefix + other.name);
    }
    return [...own, ...companions];
  }

  /** Numbers by which names sort into registration order, or `undefined` where that is not known. */
  #sortKey(name: string, groupedExperts: boolean): number[] | undefined {
    const { layer, stack, description } = this.#find(name);
    if (!description || (layer && !stack)) return undefined;
    const { order, block } = description;
    if (!layer || !stack) return [...order];
    const [group, module, leaf] = order;
    const expert = expertOf(name);
    const first = block?.modules.findIndex((other) => other.name.includes("{e}")) ?? 0;
    // Grouped GEMM has one module for all experts' first linear layers, and one for their second.
    const place =
      expert === undefined ? [module, 0, 0] : groupedExperts ? [first, module, expert] : [first, expert, module];
    return [MODEL_PARTS.indexOf(stack), layer.index, block ? group + 1 : group, ...place, leaf];
  }

  /** Names whose place is not known come last, as they were. */
  inRegistrationOrder(groupedExperts = false): string[] {
    return Array.from(this.#weights.keys(), (name) => ({
      name,
      key: this.#sortKey(name, groupedExperts) ?? [MODEL_PARTS.length],
    }))
      .sort((a, b) => a.key.reduce((order, at, index) => order || at - (b.key[index] ?? 0), 0))
      .map(({ name }) => name);
  }

  /** Optimizer state that has no names can be placed only if the order of every parameter is known. */
  assertOrderKnown(): void {
    const name = [...this.#weights.keys()].find((it) => !this.#sortKey(it, false));
    if (name === undefined) return;
    throw new RestitchError("unsupported", "its place among the model's parameters is not known", {
      tensor: name,
      hint: withoutOptimizer(),
    });
  }
}

/** The inverse of `splitSections`. */
export function joinSections(stored: ReadonlyMap<string, Tensor>): Map<string, Tensor> {
  const joined = new Map<string, Tensor>();
  for (const [name, tensor] of stored) {
    const dot = name.lastIndexOf(".");
    const [stem, suffix] = [name.slice(0, dot), name.slice(dot + 1)];
    const sections = parseName(stem).candidates.find((it) => it.parameter.sections?.includes(suffix))?.parameter
      .sections;
    const parts = sections?.map((section) => {
      const part = stored.get(`${stem}.${section}`);
      if (part) return part;
      throw new RestitchError("damaged", `its section ${section} is missing`, { tensor: stem });
    });
    joined.set(parts ? stem : name, parts ? concat(parts, 0) : tensor);
  }
  return joined;
}
