// Folds an adapter into the weights of its base model. It moves no bytes: merged weights are computed as they are read.

import { blockSummaries, plusProduct, timesBlockScales } from "../../engine/computed.ts";
import { RestitchError } from "../../errors.ts";
import { textConfigOf } from "../../models/model-files.ts";
import type { Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import type { TensorEntry } from "../../state/entry.ts";
import type { Report } from "../../state/report.ts";
import type { JsonObject } from "../../storage/json.ts";
import { formatShape, sameShape, volume } from "../../tensor/box.ts";
import { reshape, stack } from "../../tensor/compose.ts";
import type { FloatDType } from "../../tensor/dtype.ts";
import { permute } from "../../tensor/primitives.ts";
import { cast, type Tensor } from "../../tensor/tensor.ts";
import { type Adapter, assertMergeable, MERGEABLE, mismatch, possibleTargets, type Update } from "./adapter.ts";
import { isModuleToSave, parametersTargeted, scaleOf } from "./config.ts";
import { expertUpdates } from "./experts.ts";
import type { Factors } from "./names.ts";

/** transformers' Conv1D layers, whose weights are [in, out]. */
const CONV1D = /(^|\.)(c_attn|q_attn|c_proj|c_fc)$/;
const HAS_CONV1D = /^(gpt2|openai-gpt|imagegpt|decision_transformer)$/;

export function vocabularyOf(model: JsonObject | undefined): unknown {
  return textConfigOf(model).vocab_size ?? model?.vocab_size;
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
): { merged: Weights; updates: Update[] } {
  const merged = new Map(base);
  const file = adapter.origin;
  const replaced = new Set(Array.from(adapter.replacements.keys(), nameInBase));
  for (const [own, entry] of adapter.replacements) {
    const old = base.get(nameInBase(own));
    if (!old && !isModuleToSave(adapter.config, own))
      throw mismatch(file, entry.name, `the base model has no ${nameInBase(own)}`);
    if (!old && !/For\w*Classification|ForQuestionAnswering/.test(String(model?.architectures))) {
      const hint = `Give ${option("config")} a config whose "architectures" names the class that was trained`;
      const reason = "the adapter adds it, and the config's model has no place for it";
      report.refuseUnlessAllowed("misfit", reason, { file, tensor: entry.name, hint });
    }
    const { shape } = entry.value;
    const isResized =
      old?.value.shape[0] === vocabularyOf(model) && sameShape(shape.slice(1), old?.value.shape.slice(1) ?? []);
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

  const isOnExperts = (key: string): boolean =>
    possibleTargets(adapter.config, key)
      .slice(1)
      .some((name) => merged.get(nameInBase(name))?.value.shape.length === 3);
  const keys = [...adapter.factors.keys()];
  const [onExperts, onMatrices] = [keys.filter(isOnExperts), keys.filter((key) => !isOnExperts(key))];
  const { bias = "none" } = adapter.config.json;
  const biases = onMatrices.map((module) => nameInBase(`${module}.weight`).replace(/weight$/, "bias"));
  const unsaved = biases.find((name) => base.has(name) && !replaced.has(name));
  if (bias !== "none" && !adapter.isInside && unsaved) {
    const reason = `it was trained (bias = "${bias}") and not saved with the adapter, so the base's would take its place`;
    const hint = "Merge from the training checkpoint, which holds the biases";
    report.refuseUnlessAllowed("misfit", reason, { file, tensor: unsaved, hint });
  }

  const type = String(model?.model_type);
  const matrices = matrixUpdates(merged, adapter, onMatrices, nameInBase, type);
  const stacks = expertUpdates(merged, adapter, onExperts, nameInBase, type);
  const update = (name: string, after: Tensor): void => {
    const weight = merged.get(name) as TensorEntry;
    merged.set(name, { ...weight, value: cast(after, dtype ?? weight.value.dtype) });
  };
  for (const [name, { after }] of matrices) update(name, after);
  for (const [name, experts] of stacks) update(name, stack(experts.map(({ after }) => after)));
  return { merged, updates: [...matrices.values(), ...[...stacks.values()].flat()] };
}

/** By the base's name for each weight. */
function matrixUpdates(
  base: Weights,
  adapter: Adapter,
  modules: readonly string[],
  nameInBase: (name: string) => string,
  modelType: string,
): Map<string, Update> {
  const { config, origin: file } = adapter;
  const targets = modules.map((module) => {
    const factors = adapter.factors.get(module) as Factors;
    const parameter = parametersTargeted(config, module).find((it) => base.has(nameInBase(it)));
    const name = nameInBase(parameter ?? `${module}.weight`);
    const weight = base.get(name);
    if (!weight) throw mismatch(file, factors.a.name, `the base model has no ${name}`);
    assertMergeable(file, [weight, factors.a, factors.b]);
    const delta = [factors.b.value.shape[0], factors.a.value.shape[1]];
    const [fits, fitsTransposed] = [delta, delta.toReversed()].map((shape) => sameShape(shape, weight.value.shape));
    if (!fitsTransposed && (!fits || factors.isEmbedding)) {
      const reason = `it adapts a weight of ${formatShape(delta)}, and ${name} is ${formatShape(weight.value.shape)}`;
      throw mismatch(file, factors.a.name, reason);
    }
    return { module: parameter ?? module, name, weight, factors, fits, fitsTransposed };
  });

  // peft goes by each layer's class, and corrects fan_in_fan_out to suit. Only square weights leave it in doubt.
  const conv1d = HAS_CONV1D.test(modelType) || targets.some((it) => !it.fits && CONV1D.test(it.module));
  return new Map(
    targets.map(({ module, name, weight, factors, fits, fitsTransposed }) => {
      const isFanIn = conv1d ? CONV1D.test(module) : Boolean(config.json.fan_in_fan_out);
      const [a, b] = [factors.a.value, factors.b.value];
      const isTransposed = factors.isEmbedding || !fits || (fitsTransposed && isFanIn);
      const [left, right] = isTransposed ? [permute(a, [1, 0]), permute(b, [1, 0])] : [b, a];
      const sum = plusProduct(weight.name, weight.value, left, right, scaleOf(config, module, factors));
      const after = factors.magnitude ? withMagnitudes(weight.name, sum, factors.magnitude, isTransposed, file) : sum;
      return [name, { name: weight.name, before: weight.value, after }];
    }),
  );
}

/** DoRA keeps the direction of each output's weights, and gives them a trained length. */
function withMagnitudes(
  name: string,
  sum: Tensor,
  magnitudes: TensorEntry,
  isTransposed: boolean,
  file: string,
): Tensor {
  const [rows, columns] = sum.shape;
  const block = isTransposed ? [rows, 1] : [1, columns];
  const grid = isTransposed ? [1, columns] : [rows, 1];
  assertMergeable(file, [magnitudes]);
  if (magnitudes.value.count !== volume(grid)) {
    const reason = `it is ${formatShape(magnitudes.value.shape)}, and ${name} has ${volume(grid)} outputs`;
    throw mismatch(file, magnitudes.name, reason);
  }
  const writeInverse = (squares: number, view: DataView, at: number): void =>
    view.setFloat32(at, squares === 0 ? 0 : 1 / Math.sqrt(squares), true);
  const [inverseNorms] = blockSummaries(name, sum, { statistic: "sum-of-squares", block }, ["float32"], writeInverse);
  const factors = timesBlockScales(name, inverseNorms, reshape(magnitudes.value, grid), [1, 1]);
  return timesBlockScales(name, sum, factors, block);
}
