// A model is a list of modules and stacks. A stack has layers, and a layer has blocks, such as attention and an MLP.
import type { PyValue } from "../../encodings/pickle/values.ts";
import type { Shape } from "../../tensor/box.ts";
import { type Architecture, eachLayer, type Layers, type Placed } from "../architecture.ts";
import type { Fields } from "../fields.ts";
import type { JobArgs, Module } from "./module.ts";

/** By the local spec's names. */
export type Shapes = Record<string, Shape>;

/** `modules` alone let a model be resharded. The rest lets a family translate it. */
export interface Block<Settings extends object = object> {
  readonly name: string;
  /** In Megatron's order of registration. Blocks may share a name, such as `input_layernorm`. */
  readonly modules: readonly Module[];
  /** The block whose place it takes, in the layers that have it. */
  readonly replaces?: string;
  /** What stands for it in a hybrid model's pattern of layers. */
  readonly symbol?: string;
  /** `undefined` if the model has no such block. */
  readArgs?(args: Fields, layers: number): Placed<Settings> | undefined;
  writeArgs?(settings: Placed<Settings>): Record<string, PyValue>;
  /** The flags that it needs, and that Megatron's `--use-checkpoint-args` does not restore. */
  flags?(settings: Placed<Settings>): (string | false | undefined)[];
  /** Its weights in one layer. */
  shapes?(settings: Settings, model: Architecture): Shapes;
}

/** Layers named `NAME.layers.N`. */
export interface Stack {
  readonly name: string;
  /** The pipeline stage that holds its layers, unless they are split over all. */
  readonly stage: "first" | "last" | "split";
  /** What stands for its layers in a pipeline layout, which may put them on another stage. */
  readonly layoutSymbol?: string;
  /** Whether its stage holds a copy of the embedding. */
  readonly copiesEmbedding?: boolean;
  /** Whether `torch_dist` stores its layers on a leading axis, rather than each under its number. */
  isStacked(args: JobArgs): boolean;
  /** For a list of something other than layers, which are named `NAME.N`: the modules in each. */
  readonly modules?: readonly Module[];
  /** All its weights, for a stack that has settings of its own in place of the blocks'. */
  shapes?(model: Architecture): Shapes;
  /** For layers that hold their blocks in a child module, between modules of their own. */
  readonly wrapper?: {
    readonly before: readonly Module[];
    readonly child: string;
    readonly childStoredAs: string;
    readonly after: readonly Module[];
    shapes(model: Architecture): Shapes;
  };
  /** For a stack other than the decoder, whose layers the blocks read. */
  readArgs?(args: Fields, decoder: Layers): Layers | undefined;
  writeArgs?(layers: Layers): Record<string, PyValue>;
}

/** A module that is in no layer. */
export interface OuterModule extends Module {
  readonly stage: "first" | "last";
  /** Whether a job with multi-token prediction keeps it on the stage of the decoder's last layer instead. */
  readonly precedesMtp?: boolean;
  shapes(model: Architecture): Shapes;
}

export function settingsOf<S extends object>(model: Architecture, block: Block<S>): Placed<S> | undefined {
  return model.stacks.decoder.blocks[block.name] as Placed<S> | undefined;
}

/** Whether any layer has it. */
export function hasBlock<S extends object>(model: Architecture, block: Block<S>): boolean {
  return settingsOf(model, block)?.layers.includes(true) ?? false;
}

/** Puts a block in the decoder's layers, by default in all, or changes its settings there. */
export function withBlock<S extends object>(
  model: Architecture,
  block: Block<S>,
  settings: NoInfer<S> & { readonly layers?: readonly boolean[] },
): Architecture {
  const { count, blocks } = model.stacks.decoder;
  const { layers = eachLayer(count) } = settings;
  const placed = Object.entries(blocks).map(([name, other]) => [
    name,
    name === block.replaces ? { ...other, layers: other.layers.map((has, layer) => has && !layers[layer]) } : other,
  ]);
  const decoder = { count, blocks: { ...Object.fromEntries(placed), [block.name]: { ...settings, layers } } };
  return { ...model, stacks: { ...model.stacks, decoder } };
}

export function weightShapes(module: string, shape: Shape, biased = false): Shapes {
  return { [`${module}.weight`]: shape, ...(biased && { [`${module}.bias`]: [shape[0]] }) };
}

export function normShapes(module: string, model: Architecture, size = model.hiddenSize): Shapes {
  return weightShapes(module, [size], model.norm === "layer");
}

/** Megatron's frequencies are a list with an entry for each layer, or a period. Without one, every layer counts. */
export function readFrequency(
  args: Fields,
  key: string,
  layers: number,
  periodic: (layer: number, period: number) => boolean,
): boolean[] {
  if (Array.isArray(args.get(key))) return (args.list(key, layers) as unknown[]).map(Boolean);
  return eachLayer(layers, (layer) => !args.has(key) || periodic(layer, args.size(key)));
}

/** A symbol for each of a hybrid model's layers, without the `|` that ends a pipeline stage. */
export function hybridPattern(args: Pick<JobArgs, "get">): string | undefined {
  const pattern = args.get("hybrid_layer_pattern") ?? args.get("hybrid_override_pattern");
  return typeof pattern === "string" ? pattern.replaceAll("|", "") : undefined;
}

/** The pattern of a hybrid model that is made of these blocks. */
export function patternOf(model: Architecture, blocks: readonly Block[]): string {
  const symbolOf = (_: unknown, layer: number) => blocks.find((it) => settingsOf(model, it)?.layers[layer])?.symbol;
  return Array.from({ length: model.stacks.decoder.count }, symbolOf).join("");
}

/** Those that are null are left out. */
export function asFlags(args: Record<string, number | null>): string[] {
  return Object.entries(args).flatMap(([name, value]) => (value === null ? [] : `${flagOf(name)} ${value}`));
}

export const flagOf = (arg: string): string => `--${arg.replaceAll("_", "-")}`;

/** Nothing, where every layer counts. */
export function writeFrequency(layers: readonly boolean[] | undefined): number[] | undefined {
  return layers?.includes(false) ? layers.map(Number) : undefined;
}
