// Signs that weights are not those of the config beside them. transformers loads what fits, and makes up the rest.

import { examples } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { JsonObject } from "../storage/json.ts";
import { formatShape } from "../tensor/box.ts";
import { statedTie, textConfigOf } from "./model-files.ts";
import { type Fault, faultsOf, predictingLayers } from "./transformers/faults.ts";
import { weightsIn } from "./transformers/names.ts";
import type { TransformersModel } from "./transformers/structure.ts";
import type { Size } from "./transformers/table.ts";
import { type Weights, withoutWrappers } from "./weights.ts";

const LAYER = /^(?:(?:model\.)?(?:language_model\.)?(?:model\.)?layers|(?:transformer\.)?h)\.(\d+)\./;

export interface Misfit {
  readonly reason: string;
  readonly hint: string;
}

export const fillHint = (): string =>
  `If they were frozen, take them from the base model with ${option("fillFrom", "BASE")}`;
const ownConfigHint = (): string => `Give the model's own config to ${option("config")}`;

/** What shows in any model, known or not. */
export function plainMisfit(weights: Weights, config: JsonObject): Misfit | undefined {
  // A model's own code may look for any names.
  const prefix = !config.auto_map && strayPrefix(weights, ["model.", "lm_head.", `${config.model_type}.`]);
  if (!prefix) return layerMisfit(weights, config);
  const reason = `every name begins with "${prefix}", where transformers would not look`;
  return { reason, hint: `Pass ${option("stripPrefix", prefix)}` };
}

/** For a model whose weights are not all known: the config gives it a head of its own, and no weight could be that. */
export function lackingHead(weights: Weights, config: JsonObject): Misfit | undefined {
  const couldBeHead = (name: string): boolean =>
    /head|output|_out\b|logit|unembed|predictions/.test(name.replace(/\.\d+\..*/, ""));
  const hasHead = /ForCausalLM|LMHead|ForConditionalGeneration/.test(String(config.architectures));
  return statedTie(config) === false && hasHead && ![...weights.keys()].some(couldBeHead) ? noHead() : undefined;
}

function noHead(): Misfit {
  const reason = "there is no lm_head.weight and the config does not tie it, so transformers would make one up";
  const hint = `If the head was tied in training, set "tie_word_embeddings": true in the config. If it was frozen, pass ${option("fillFrom", "BASE")}`;
  return { reason, hint };
}

export function faultsOfWeights(model: TransformersModel, weights: Weights): Fault[] {
  try {
    const held = weightsIn("transformers", model, weights);
    return faultsOf(model, new Map(Array.from(held, ([name, { value }]) => [name, value.shape])));
  } catch (error) {
    // Rules find a part missing, such as one expert.
    if (!(error instanceof RestitchError) || error.code !== "not-found") throw error;
    return [{ kind: "missing", name: String(error.tensor) }];
  }
}

export function listed(faults: readonly { name: string }[]): string {
  return examples(
    Array.from(faults, ({ name }) => JSON.stringify(name)),
    1,
  );
}

/** Tensors that the model ignores are no misfit by themselves, and are left to the caller. */
export function misfitOf({ className }: TransformersModel, faults: readonly Fault[]): Misfit | undefined {
  const [missing, strays, beyond] = ["missing", "stray", "beyond"].map((kind) =>
    faults.filter((it) => it.kind === kind),
  );
  if (missing.length > 0 && strays.length > 0) {
    const reason = `these are not the names of the config's ${className}, which has no ${listed(strays)}, and needs ${listed(missing)}`;
    const wrapped = strays.find(({ name }) => missing.some((it) => name.endsWith(`.${it.name}`)));
    const own = wrapped && missing.find(({ name }) => wrapped.name.endsWith(`.${name}`));
    const prefix = own && wrapped.name.slice(0, -own.name.length);
    const hint = prefix
      ? `If a wrapper put "${prefix}" before them, take the model alone with ${option("include")} and ${option("stripPrefix")}`
      : `${ownConfigHint()}, or map the names with ${option("rules")}`;
    return { reason, hint };
  }
  const misshapen = faults.find((it) => it.kind === "shape");
  if (misshapen) {
    const { name, shape, wanted, sizes } = misshapen;
    const fields = new Set(sizes.filter((_, axis) => (wanted[axis] ?? shape[axis]) !== shape[axis]).flatMap(fieldsIn));
    const by = fields.size > 0 ? `, by its ${[...fields].join(" and ")},` : "";
    const needed = wanted.map((length, axis) => length ?? shape[axis]);
    const reason = `the shape of ${JSON.stringify(name)} is ${formatShape(shape)}, and the config${by} needs ${formatShape(needed)}`;
    return { reason, hint: ownConfigHint() };
  }
  if (missing.length === 1 && /(^|\.)lm_head\.weight$/.test(missing[0].name)) return noHead();
  if (missing.length > 0) {
    const reason = `the config's ${className} needs ${listed(missing)}, which transformers would make up`;
    return { reason, hint: fillHint() };
  }
  if (beyond.length === 0) return undefined;
  const reason = `the config has too few layers, so transformers would ignore ${listed(beyond)}`;
  return { reason, hint: ownConfigHint() };
}

export function fieldsIn(size: Size): string[] {
  if (typeof size === "string") return [size.split("|")[0]];
  return typeof size === "object" && size ? [...fieldsIn(size[1]), ...fieldsIn(size[2])] : [];
}

function layerMisfit(weights: Weights, config: JsonObject): Misfit | undefined {
  const text = textConfigOf(config);
  // A config with both `num_layers` and `num_hidden_layers` counts the halves of each layer in the second.
  const wanted = text.num_hidden_layers === undefined ? text.n_layer : (text.num_layers ?? text.num_hidden_layers);
  const layers = new Set([...weights.keys()].flatMap((name) => LAYER.exec(name)?.[1] ?? []).map(Number));
  if (typeof wanted !== "number" || layers.size === 0) return undefined;
  const isShort = [...layers].filter((layer) => layer < wanted).length < wanted;
  if (!isShort && Math.max(...layers) < wanted + predictingLayers(config)) return undefined;
  const outcome = isShort ? "make up the missing ones" : "ignore the extra ones";
  const reason = `the config has ${wanted} layers and the weights ${layers.size}, so transformers would ${outcome}`;
  return { reason, hint: isShort ? `${ownConfigHint()}. ${fillHint()}` : ownConfigHint() };
}

/** What a trainer that holds the model as an attribute put before its `roots`, as the source spells it. */
function strayPrefix(weights: Weights, roots: readonly string[]): string | undefined {
  const names = [...weights.keys()];
  let prefix = "";
  for (const key of names[0].split(".").slice(0, -1)) {
    prefix += `${key}.`;
    if (!names.every((name) => name.startsWith(prefix))) return undefined;
    if (!names.some((name) => roots.some((root) => name.startsWith(prefix + root)))) continue;
    const keys = (weights.get(names[0])?.name ?? "").split(".");
    const own = keys.findIndex((_, at) => withoutWrappers(keys.slice(at).join(".")) === names[0].slice(prefix.length));
    return `${keys.slice(0, own).join(".")}.`;
  }
  return undefined;
}
