// Finds what models/blocks/ says of a parameter, under any of its spellings.
import type { Block, Stack } from "../../models/blocks/block.ts";
import { BUFFER, columnParallel, type Module, type ModuleParameter, norm } from "../../models/blocks/module.ts";
import { BLOCKS, MODEL_PARTS, STACKS } from "../../models/blocks/registry.ts";
import { LANGUAGE_MODEL } from "../../models/blocks/vision.ts";
import { genericName, type LayerName, layerOf } from "./names.ts";

export interface Description {
  readonly module: Module;
  /** The parameter's name within the module. */
  readonly leaf: string;
  readonly parameter: ModuleParameter;
  /** The block's place in the registry, the module's in the block, and the parameter's in the module. */
  readonly order: readonly [number, number, number];
  readonly block?: Block;
}

type Table = Map<string, Description[]>;

function tabulate(groups: readonly (Block | { modules: readonly Module[] })[]): Table {
  const table: Table = new Map();
  for (const [position, group] of groups.entries()) {
    for (const [index, module] of group.modules.entries()) {
      for (const [at, [leaf, parameter]] of Object.entries(module.parameters).entries()) {
        const described = { module, leaf, parameter, block: "name" in group ? group : undefined };
        const add = (name: string, ...order: [number, number]): void =>
          void table.set(name, [...(table.get(name) ?? []), { ...described, order: [position, ...order] }]);
        for (const name of new Set([leaf, parameter.storedAs ?? leaf])) add(`${module.name}.${name}`, index, at);
        // A fused norm's weight and bias come before those of its linear module.
        const linear = group.modules.findIndex(({ name }) => name === module.fusedInto);
        if (module.fusedInto) add(`${module.fusedInto}.layer_norm_${leaf}`, linear, at - 2);
      }
    }
  }
  return table;
}

const IN_LAYERS = tabulate(BLOCKS);
const OUTSIDE_LAYERS = tabulate(MODEL_PARTS.map((part) => ({ modules: "parameters" in part ? [part] : [] })));
/** What a stack's layers hold besides blocks, which are ordered between a wrapper's own modules. */
const BESIDE_BLOCKS = new Map(
  STACKS.filter(({ wrapper, modules }) => wrapper ?? modules).map((stack) => {
    const groups = [stack.modules ?? stack.wrapper?.before, ...BLOCKS.map(() => []), stack.wrapper?.after];
    return [stack, tabulate(groups.map((modules = []) => ({ modules })))];
  }),
);

export interface ParsedName {
  readonly layer?: LayerName;
  /** Absent in a stack that models/blocks/ does not describe. */
  readonly stack?: Stack;
  /** What comes before the name that a block gives it, in the model and in `torch_dist`. */
  readonly prefix: string;
  readonly storedPrefix: string;
  readonly rest: string;
  /** One for each block that has a parameter of this name. */
  readonly candidates: readonly Description[];
}

export function parseName(name: string): ParsedName {
  const layer = layerOf(name);
  const stack = layer && STACKS.find((known) => known.name === layer.stack);
  const wrapper = stack?.wrapper;
  const start = layer?.prefix ?? (name.startsWith(LANGUAGE_MODEL) ? LANGUAGE_MODEL : "");
  const children = wrapper ? [wrapper.child, wrapper.childStoredAs].map((child) => `${start}${child}.`) : [];
  // A child with layers of its own, as in a hybrid model, is stored under the name it has.
  const child = children.find((it) => name.startsWith(it) && !name.startsWith(`${it}layers.`));
  const [prefix, storedPrefix] = child ? children : [start, start];
  const rest = name.slice((child ?? start).length);
  const table = !layer ? OUTSIDE_LAYERS : (stack && !child && BESIDE_BLOCKS.get(stack)) || IN_LAYERS;
  return { layer, stack, prefix, storedPrefix, rest, candidates: table.get(genericName(rest)) ?? [] };
}

/** The little that Megatron's naming conventions tell of a parameter that no block describes. */
export function byConvention(name: string): Pick<Description, "module" | "parameter"> | undefined {
  if (/\.(expert_bias|local_tokens_per_expert|inv_freq)$/.test(name)) return { module: UNKNOWN, parameter: BUFFER };
  if (/(_layernorm\.|\.layer_norm_)(weight|bias)$/.test(name))
    return { module: NORM, parameter: NORM.parameters.weight };
  return /\.(linear_\w+|\w+_proj)\.weight$/.test(name)
    ? { module: LINEAR, parameter: { cut: () => undefined } }
    : undefined;
}

const [UNKNOWN, NORM, LINEAR] = [{ name: "", parameters: {} }, norm(""), columnParallel("")];

/** Whether an optimizer updates it, as far as its name tells. */
export function isTrained(name: string): boolean {
  return !(parseName(name).candidates[0] ?? byConvention(name))?.parameter.buffer;
}

export function hasQuantizableName(name: string): boolean {
  return name.endsWith(".weight") && (parseName(name).candidates[0] ?? byConvention(name))?.module.quantizable === true;
}
