// Folds an adapter into the weights of its base model. It moves no bytes: merged weights are computed as they are read.

import { plusProduct } from "../../engine/computed.ts";
import { RestitchError } from "../../errors.ts";
import type { Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import type { Report } from "../../state/report.ts";
import type { JsonObject } from "../../storage/json.ts";
import { formatShape, sameShape } from "../../tensor/box.ts";
import type { DType, FloatDType } from "../../tensor/dtype.ts";
import { permute } from "../../tensor/primitives.ts";
import { cast } from "../../tensor/tensor.ts";
import { type AdapterConfig, isModuleToSave, scaleOf } from "./config.ts";
import type { Factors } from "./names.ts";

const MERGEABLE: readonly DType[] = ["float16", "bfloat16", "float32"];
/** transformers' Conv1D layers, whose weights are [in, out]. */
const CONV1D = /(^|\.)(c_attn|q_attn|c_proj|c_fc)$/;
const HAS_CONV1D = /^(gpt2|openai-gpt|imagegpt|decision_transformer)$/;

export interface Adapter {
  readonly origin: string;
  /** Whether it lies in one checkpoint with its base. */
  readonly isInside: boolean;
  readonly config: AdapterConfig;
  readonly factors: ReadonlyMap<string, Factors>;
  /** Tensors that were trained in full, with no factors. */
  readonly replacements: Weights;
  /** Those among them that are known to be copies of their own, which no tie binds. */
  readonly copies: ReadonlySet<string>;
}

/**
 * The base's name for each of the adapter's. One of them may lack a prefix that the other has: published GPT-2 weights
 * have no `transformer.`.
 */
export function alignNames(base: Weights, { factors, origin }: Adapter): (name: string) => string {
  const targets = Array.from(factors.keys(), (module) => `${module}.weight`);
  const [first] = targets;
  const guesses = [...base.keys()].flatMap((own) => {
    if (own.endsWith(`.${first}`)) return (name: string): string => own.slice(0, -first.length) + name;
    const prefix = first.endsWith(`.${own}`) ? first.slice(0, -own.length) : undefined;
    return prefix ? (name: string): string => (name.startsWith(prefix) ? name.slice(prefix.length) : name) : [];
  });
  const fitting = base.has(first) ? [] : guesses.filter((rename) => base.has(rename(first)));
  if (fitting.length <= 1) return fitting[0] ?? ((name) => name);
  const candidates = fitting.map((rename) => rename(first)).join(" or ");
  throw new RestitchError("invalid", `it could adapt ${candidates}`, { file: origin, tensor: first });
}

interface Setting {
  readonly model: JsonObject | undefined;
  readonly dtype: FloatDType | undefined;
  /** The names that the base gives to its one tied weight. */
  readonly tied: ReadonlySet<string>;
}

/** `base` with the adapter's changes, each rounded once, to `dtype` or else to that of the weight it changes. */
export function applyAdapter(
  base: Weights,
  adapter: Adapter,
  nameInBase: (name: string) => string,
  { model, dtype, tied }: Setting,
  report: Report,
): Weights {
  const merged = new Map(base);
  const file = adapter.origin;
  const replaced = new Set(Array.from(adapter.replacements.keys(), nameInBase));
  for (const [own, entry] of adapter.replacements) {
    const old = base.get(nameInBase(own));
    if (!old && !isModuleToSave(adapter.config, own)) throw unmatched(file, entry.name, nameInBase(own));
    if (!old && !/For\w*Classification|ForQuestionAnswering/.test(String(model?.architectures))) {
      const hint = `Give ${option("config")} a config whose "architectures" names the class that was trained`;
      const reason = "the adapter adds it, and the config's model has no place for it";
      report.refuseUnlessAllowed("misfit", reason, { file, tensor: entry.name, hint });
    }
    const { shape } = entry.value;
    const isResized =
      old?.value.shape[0] === model?.vocab_size && sameShape(shape.slice(1), old?.value.shape.slice(1) ?? []);
    if (old && !isResized && !sameShape(shape, old.value.shape)) {
      const reason = `it is ${formatShape(shape)}, and the weight it replaces ${formatShape(old.value.shape)}`;
      throw new RestitchError("invalid", reason, { file, tensor: entry.name });
    }
    const keepsType = old && [old, entry].every(({ value }) => MERGEABLE.includes(value.dtype));
    const value = keepsType ? cast(entry.value, dtype ?? old.value.dtype) : entry.value;
    // peft loads what is not a copy into the base's own parameter, and so under each of its names.
    const isShared = tied.has(nameInBase(own)) && !adapter.copies.has(own) && !isModuleToSave(adapter.config, own);
    const aliases = isShared ? [...tied].filter((name) => !replaced.has(name)) : [];
    for (const name of [nameInBase(own), ...aliases]) merged.set(name, { ...(base.get(name) ?? entry), value });
  }

  const targets = Array.from(adapter.factors, ([module, factors]) => {
    const name = nameInBase(`${module}.weight`);
    const weight = merged.get(name);
    if (!weight) throw unmatched(file, factors.a.name, name);
    for (const { name: tensor, value } of [weight, factors.a, factors.b]) {
      if (MERGEABLE.includes(value.dtype)) continue;
      const hint = value.dtype.startsWith("float8")
        ? `Add ${option("dequantize")}`
        : `Merging works on ${MERGEABLE.join(", ")}`;
      throw new RestitchError("unsupported", `it is ${value.dtype}, and cannot be merged`, { file, tensor, hint });
    }
    const delta = [factors.b.value.shape[0], factors.a.value.shape[1]];
    const [fits, fitsTransposed] = [delta, delta.toReversed()].map((shape) => sameShape(shape, weight.value.shape));
    if (!fitsTransposed && (!fits || factors.isEmbedding)) {
      const reason = `it adapts a weight of ${formatShape(delta)}, and ${name} is ${formatShape(weight.value.shape)}`;
      throw new RestitchError("invalid", reason, {
        file,
        tensor: factors.a.name,
        hint: "The adapter may be for another model",
      });
    }
    return { module, name, weight, factors, fits, fitsTransposed };
  });

  const { bias = "none" } = adapter.config.json;
  const biases = targets.map(({ name }) => name.replace(/weight$/, "bias"));
  if (bias !== "none" && !adapter.isInside && biases.some((name) => base.has(name) && !replaced.has(name))) {
    report.warn(`the adapter was trained with bias = "${bias}" and saved without the biases, so the base's are kept`);
  }

  // peft goes by each layer's class, and corrects fan_in_fan_out to suit. Only square weights leave it in doubt.
  const conv1d = HAS_CONV1D.test(String(model?.model_type)) || targets.some((it) => !it.fits && CONV1D.test(it.module));
  for (const { module, name, weight, factors, fits, fitsTransposed } of targets) {
    const isFanIn = conv1d ? CONV1D.test(module) : Boolean(adapter.config.json.fan_in_fan_out);
    const [a, b] = [factors.a.value, factors.b.value];
    const isTransposed = factors.isEmbedding || !fits || (fitsTransposed && isFanIn);
    const [left, right] = isTransposed ? [permute(a, [1, 0]), permute(b, [1, 0])] : [b, a];
    const sum = plusProduct(weight.name, weight.value, left, right, scaleOf(adapter.config, module, factors));
    merged.set(name, { ...weight, value: cast(sum, dtype ?? weight.value.dtype) });
  }
  return merged;
}

function unmatched(file: string, tensor: string, wanted: string): RestitchError {
  const hint = "The adapter may be for another model";
  return new RestitchError("invalid", `the base model has no ${wanted}`, { file, tensor, hint });
}
