// How peft names tensors: in a saved adapter, and in a live model, whose names training checkpoints keep.

import { RestitchError } from "../../errors.ts";
import type { Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import type { TensorEntry } from "../../state/entry.ts";

export const SAVED_PREFIX = "base_model.model.";
export const EMBEDDING_OR_HEAD = /(^|\.)(embed_\w+|wte|\w+_embeddings|shared|lm_head)\.weight$/;
const OUTER_MODEL = /^(.*\.)?base_model\.model\./;
const INNER_LAYER = /(?<=^|\.)(base_layer|original_module)\./g;
const FACTOR = /^(.+)\.lora_(?:([AB])(?:\.([^.]+))?\.weight|embedding_([AB])(?:\.([^.]+))?)$/;
const MAGNITUDE = /^(.+)\.lora_magnitude_vector(?:\.(?!weight$)([^.]+))?(?:\.weight)?$/;
/** peft wraps a module once for each of its parameters that it adapts. */
const INNER_WRAPPERS = /(\.base_layer)+(?=\.lora_|$)/;
const TRAINED_COPY = /^(.+)\.modules_to_save\.(?:([^.]+)\.)?(.+)$/;
const VARIANTS: readonly (readonly [RegExp, string])[] = [
  [/\.lora_B(\.[^.]+)?\.bias$/, "LoRA with lora_bias"],
  [/\.lora_E(\.|$)/, "AdaLoRA"],
  [/\.trainable_tokens_\w+/, "trainable_token_indices"],
  [/\.lora_[ab]\.weight$/, "torchtune's form of LoRA"],
  [/\.lora_diag(\.|$)/, "KaSA"],
];

/** The two factors that adapt one module: `a` is [rank, in] and `b` is [out, rank]. */
export interface Factors {
  readonly a: TensorEntry;
  readonly b: TensorEntry;
  readonly isEmbedding: boolean;
  /** DoRA's length for each output's weights. */
  readonly magnitude?: TensorEntry;
}

/** A model's weights, sorted by what they are to peft, and named as in the model that it wraps. */
export interface AdaptedModel {
  /** By module, with `.base_layer` after it once for each wrapper around this one. */
  readonly factors: ReadonlyMap<string, Factors>;
  /** The `modules_to_save` of a live model. A saved adapter mostly has them among the rest. */
  readonly trained: Weights;
  readonly rest: Weights;
}

export function isAdapterName(name: string): boolean {
  return (
    [FACTOR, MAGNITUDE, TRAINED_COPY].some((it) => it.test(name)) || VARIANTS.some(([pattern]) => pattern.test(name))
  );
}

export function unwrappedName(name: string): string {
  return name.replace(OUTER_MODEL, "").replace(INNER_LAYER, "");
}

/** The module that a key of `factors` adapts. */
export function wrappedModule(key: string): string {
  return key.replace(INNER_WRAPPERS, "");
}

export function moduleOf(name: string): string {
  return name.slice(0, Math.max(0, name.lastIndexOf(".")));
}

export function sortWeights(weights: Weights, file: string): AdaptedModel {
  const halves = new Map<string, Partial<Factors>>();
  const [trained, rest]: Weights[] = [new Map(), new Map()];
  const adapters = new Set<string | undefined>();
  for (const [stored, entry] of weights) {
    const where = { file, tensor: entry.name };
    const variant = VARIANTS.find(([pattern]) => pattern.test(stored))?.[1];
    if (variant) throw new RestitchError("unsupported", `it belongs to ${variant}, which is not supported`, where);
    const name = unwrappedName(stored);
    const [factor, magnitude, copy] = [FACTOR, MAGNITUDE, TRAINED_COPY].map((pattern) => pattern.exec(name));
    if (factor) {
      const [, module, linear, linearAdapter, embedding, embeddingAdapter] = factor;
      adapters.add(linearAdapter ?? embeddingAdapter);
      const key = module + (INNER_WRAPPERS.exec(stored)?.[0] ?? "");
      halves.set(key, { ...halves.get(key), [(linear ?? embedding).toLowerCase()]: entry, isEmbedding: !linear });
    } else if (magnitude) {
      adapters.add(magnitude[2]);
      halves.set(magnitude[1], { ...halves.get(magnitude[1]), magnitude: entry });
    } else if (/\.lora_\w+(\.|$)/.test(name)) {
      throw new RestitchError("unsupported", "it belongs to an unknown variant of LoRA", where);
    } else if (copy) {
      adapters.add(copy[2]);
      trained.set(`${copy[1]}.${copy[3]}`, entry);
    } else if (weights.has(stored.replace(/[^.]+$/, "original_module.$&"))) {
      // Where it saves the embeddings too, peft stores a trained copy under the plain name, beside the original.
      trained.set(name, entry);
    } else if (rest.has(name)) {
      throw new RestitchError("invalid", `it and ${JSON.stringify(rest.get(name)?.name)} are both ${name}`, where);
    } else {
      rest.set(name, entry);
    }
  }
  if (adapters.size > 1) {
    const names = Array.from(adapters, (name) => name ?? "(unnamed)");
    const hint = `Leave out all but one, as in ${option("exclude")} '*.${names[1]}.*'`;
    throw new RestitchError("invalid", `it holds several adapters: ${names.join(", ")}`, { file, hint });
  }
  const factors = new Map<string, Factors>();
  for (const [module, { a, b, magnitude, isEmbedding = false }] of halves) {
    const tensor = (a ?? b ?? magnitude)?.name;
    if (!a || !b) throw new RestitchError("damaged", `its lora_${a ? "B" : "A"} is missing`, { file, tensor });
    factors.set(module, checked({ a, b, isEmbedding, magnitude }, file));
  }
  return { factors, trained, rest };
}

function checked(factors: Factors, file: string): Factors {
  for (const { name: tensor, value } of [factors.a, factors.b]) {
    if (value.count === 0) {
      const hint = "Under ZeRO-3 or FSDP, parameters must be gathered before an adapter is saved";
      throw new RestitchError("damaged", "it is an empty placeholder", { file, tensor, hint });
    }
    if (value.shape.length !== 2) {
      const reason = "it is not a matrix, and LoRA on convolutions is not supported";
      throw new RestitchError("unsupported", reason, { file, tensor });
    }
  }
  const [rank, other] = [factors.a.value.shape[0], factors.b.value.shape[1]];
  if (rank === other) return factors;
  const reason = `it has rank ${rank}, and its lora_B rank ${other}`;
  throw new RestitchError("damaged", reason, { file, tensor: factors.a.name });
}
