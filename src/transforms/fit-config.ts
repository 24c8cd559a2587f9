// Holds an export's weights to its config: corrects the config where the weights settle it, and otherwise refuses.
import {
  faultsOfWeights,
  fieldsIn,
  fillHint,
  lackingHead,
  listed,
  type Misfit,
  misfitOf,
  plainMisfit,
} from "../models/fit.ts";
import { numberedLabels, readConfig } from "../models/model-files.ts";
import { isQuantized } from "../models/quantized.ts";
import type { Fault } from "../models/transformers/faults.ts";
import { classesLike, faultsOfNames, findModel, hasOwnCode } from "../models/transformers/model.ts";
import { obstacleTo } from "../models/transformers/names.ts";
import type { TransformersModel } from "../models/transformers/structure.ts";
import { modelWeights, type Weights } from "../models/weights.ts";
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { isJsonObject, type JsonObject } from "../storage/json.ts";
import { withChangedValue, withEditedConfig, withoutKey, withTopKeys } from "./config-text.ts";

/** Methods whose weights are stored quantized. Others, such as BitNet's, may quantize as the model loads. */
const STORED_QUANTIZED = /^(fp8|fbgemm_fp8|mxfp4|gptq|awq|bitsandbytes|compressed-tensors|modelopt|auto-round)$/;

const SIZE = /^(hidden_size|num_hidden_layers|num_(attention|key_value)_heads|head_dim|intermediate_size)$/;

/** An edit to the config's text, and what the user is told of it. */
interface Correction {
  readonly field: string;
  readonly note: string;
  edit(text: string): string;
}

export interface FitContext {
  /** The checkpoint as it was read. */
  readonly source: Snapshot;
  /** Whether the config is the one that the weights were published with. */
  readonly isOwnConfig: boolean;
  readonly willQuantize: boolean;
  readonly report: Report;
}

/** `made` holds the corrections so far. Each is made once: an embedding and a head may each ask for a vocabulary. */
export async function fitConfig(snapshot: Snapshot, context: FitContext, made: Correction[] = []): Promise<Snapshot> {
  const { source, isOwnConfig, willQuantize, report } = context;
  const refuse = (misfit: Misfit | undefined): void =>
    misfit && report.refuseUnlessAllowed("misfit", misfit.reason, { file: source.origin, hint: misfit.hint });
  const weights = modelWeights(snapshot);
  refuse(unsavedWeights(snapshot) ?? scheduleFreeInTraining(source));
  const config = await readConfig(snapshot.sideFiles);
  if (!config) return snapshot;
  refuse(plainMisfit(weights, config) ?? invalidSize(config) ?? (isOwnConfig ? undefined : notAModelConfig(config)));

  const model = await findModel(config, [...weights.keys()]);
  const isChecked = model && !isQuantized(weights) && !obstacleTo(model);
  const faults = isChecked ? faultsOfWeights(model, weights) : [];
  const correction =
    (!willQuantize && staleQuantization(config, weights)) ||
    (isChecked && ((!isOwnConfig && otherHead(model, weights, faults)) || otherVocabulary(config, faults)));
  if (correction && !made.some(({ field }) => field === correction.field)) {
    report.warn(correction.note);
    return fitConfig(await withEditedConfig(snapshot, correction.edit), context, [...made, correction]);
  }
  if (!model && (config.model_type !== undefined || hasOwnCode(config))) {
    const why = hasOwnCode(config) ? "the model has code of its own" : `this ${config.model_type} model is not known`;
    report.warn(`the weights keep their names, which were not checked against the config: ${why}`);
  }
  if (!isChecked) {
    refuse(lackingHead(weights, config));
    if (model && !isOwnConfig) report.warn("the weights' names were not checked against the config");
    return snapshot;
  }
  const misfit = misfitOf(model, faults);
  refuse(misfit ?? otherLabels(model, weights));
  const strays = faults.filter(({ kind }) => kind === "stray");
  if (misfit || strays.length === 0) return snapshot;
  const reason = `transformers will ignore ${listed(strays)}, which the config's ${model.className} does not have`;
  // Within a layer, or as another class's head, they were part of what the trained model computed.
  const wasUsed =
    strays.some(({ name }) => /^(?!.*\bmtp).*\.\d+\..*\.(weight|bias)$/.test(name)) ||
    classesThatFit(model, weights).length > 0;
  if (isOwnConfig || !wasUsed) report.warn(reason);
  else
    refuse({ reason, hint: `Correct the config and its "architectures", or leave them out with ${option("exclude")}` });
  return snapshot;
}

function unsavedWeights({ unsavedWeights: unsaved = [] }: Snapshot): Misfit | undefined {
  if (unsaved.length === 0) return undefined;
  const reason = `no values were saved for ${unsaved.length} weights, such as ${unsaved[0]}, so transformers would make them up`;
  return { reason, hint: fillHint() };
}

function scheduleFreeInTraining({ entries }: Snapshot): Misfit | undefined {
  const flag = entries.find(({ name, value }) => value === true && /param_groups\..+\.train_mode$/.test(name));
  const reason = `${flag?.name} is true, so these are a schedule-free optimizer's training weights, and not those for inference`;
  return flag && { reason, hint: "Call the optimizer's eval() before saving" };
}

function notAModelConfig(config: JsonObject): Misfit | undefined {
  if (typeof config.model_type === "string" || config._class_name || config.auto_map) return undefined;
  const reason = "its config.json has no model_type, without which transformers cannot load it";
  return { reason, hint: `Give the model's config to ${option("config")}` };
}

function invalidSize(config: JsonObject): Misfit | undefined {
  const fields = [config, ...Object.values(config)].filter(isJsonObject).flatMap(Object.entries);
  const [key, value] =
    fields.find(([key, value]) => SIZE.test(key) && (typeof value === "string" || value % 1 > 0)) ?? [];
  if (key === undefined || hasOwnCode(config)) return undefined;
  return { reason: `the config's ${key} must be a whole number, not ${JSON.stringify(value)}`, hint: "Correct it" };
}

function staleQuantization({ quantization_config: settings }: JsonObject, weights: Weights): Correction | undefined {
  if (!isJsonObject(settings) || isQuantized(weights)) return undefined;
  if (!STORED_QUANTIZED.test(String(settings.quant_method ?? "bitsandbytes"))) return undefined;
  const note = "the weights are not quantized, so quantization_config was taken out of the config";
  return { field: "quantization_config", note, edit: (text) => withoutKey(text, "quantization_config") };
}

/** Tokens were added or padding was cut: the only faults are rows of the vocabulary, and they all agree. */
function otherVocabulary(config: JsonObject, faults: readonly Fault[]): Correction | undefined {
  const changes = faults.flatMap((fault) => {
    if (fault.kind !== "shape") return [];
    return fault.wanted.flatMap((was, axis) => {
      const [size, is] = [fault.sizes[axis], fault.shape[axis]];
      const isVocabulary = typeof size === "string" && /(^|\.)vocab_size$/.test(fieldsIn(size)[0]);
      return (was ?? is) === is ? [] : [{ was, is, isVocabulary }];
    });
  });
  const [first] = changes;
  if (!first || !changes.every((it) => it.isVocabulary && it.was === first.was && it.is === first.is)) return undefined;
  const ids = [config, config.text_config]
    .filter(isJsonObject)
    .flatMap((it) => [it.bos_token_id, it.eos_token_id, it.pad_token_id]);
  if (first.is < Number(first.was) && ids.flat().some((id) => Number(id) >= first.is)) return undefined;
  return {
    field: "vocab_size",
    note: `the weights have a vocabulary of ${first.is}, so the config's vocab_size of ${first.was} was changed`,
    edit: (text) => withChangedValue(text, "vocab_size", first.was, first.is),
  };
}

function classesThatFit(model: TransformersModel, weights: Weights): TransformersModel[] {
  return classesLike(model).filter((it) => faultsOfNames(it, [...weights.keys()]).length === 0);
}

/** How many labels the weights' classifier tells apart. */
function labelsOf(weights: Weights): number | undefined {
  return ["score", "classifier", "classifier.out_proj"]
    .map((it) => weights.get(`${it}.weight`)?.value.shape[0])
    .find(Boolean);
}

/** The config is the base model's, and the weights have a head that only one class has, such as a reward model's. */
function otherHead(model: TransformersModel, weights: Weights, faults: readonly Fault[]): Correction | undefined {
  if (!faults.some(({ kind }) => kind === "stray")) return undefined;
  const isBiasFree = weights.has("score.weight") && !weights.has("score.bias");
  const [fitting, ...others] = classesThatFit(model, weights)
    .map(({ className }) => className)
    .filter((name) => !(isBiasFree && name.endsWith("ForTokenClassification")));
  if (fitting === undefined || others.length > 0) return undefined;
  const count = labelsOf(weights);
  const isNamed = count === undefined || count === Object.keys(model.config.id2label ?? {}).length;
  const keys = { architectures: [fitting], ...(!isNamed && numberedLabels(count)) };
  return {
    field: "architectures",
    note: `the weights are those of a ${fitting}, so the config's architectures now names that`,
    edit: (text) => withTopKeys(text, keys),
  };
}

function otherLabels({ className, config }: TransformersModel, weights: Weights): Misfit | undefined {
  const count = /(Sequence|Token|Image)Classification$/.test(className) ? labelsOf(weights) : undefined;
  const stated = config.num_labels ?? (config.id2label ? Object.keys(config.id2label).length : 2);
  if (count === undefined || count === stated) return undefined;
  return { reason: `the classifier has ${count} labels, and the config ${stated}`, hint: 'Correct its "id2label"' };
}
