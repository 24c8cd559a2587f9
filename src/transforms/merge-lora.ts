// Merges a LoRA adapter into the weights, or refuses an output that would silently ignore it.

import { RestitchError } from "../errors.ts";
import type { Adapter } from "../formats/peft/adapter.ts";
import { align } from "../formats/peft/align.ts";
import { adapterConfigFile, readAdapterConfig } from "../formats/peft/config.ts";
import { trainedModel } from "../formats/peft/head.ts";
import { applyAdapter, vocabularyOf } from "../formats/peft/merge.ts";
import { EMBEDDING_OR_HEAD, isAdapterName, moduleOf, sortWeights, unwrappedName } from "../formats/peft/names.ts";
import { assertUpdateSurvives } from "../formats/peft/rounding.ts";
import type { WriteContext } from "../formats/writer.ts";
import { ADAPTER_CONFIG_FILE, readConfig, withTokenizerOf } from "../models/model-files.ts";
import { tiedNames } from "../models/ties.ts";
import { addsToTokenizer } from "../models/tokenizers.ts";
import { modelWeights, type Weights, weightBeside } from "../models/weights.ts";
import { option } from "../option-names.ts";
import type { TensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import { isWeight } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { JsonObject } from "../storage/json.ts";
import type { FloatDType } from "../tensor/dtype.ts";
import { Footprint } from "../tensor/footprint.ts";
import { sameElements, type Tensor } from "../tensor/tensor.ts";
import { withChangedValue, withEditedConfig, withKey, withTopKeys } from "./config-text.ts";

/** These leave the base's weights alone. Others, such as PiSSA, move a part of them into the adapter. */
const HARMLESS_INIT = /^(true|false|gaussian|eva|orthogonal|mica|nora)$/i;

/** The model's weights, with the adapter that was saved `apart`, or else the one among them, folded in. */
export async function mergeLora(
  snapshot: Snapshot,
  apart: Snapshot | undefined,
  dtype: FloatDType | undefined,
  { report, reading }: WriteContext,
): Promise<Snapshot> {
  const inside = sortWeights(modelWeights(snapshot, report), snapshot.origin);
  if (apart && inside.factors.size + inside.trained.size > 0) {
    const hint = `Merge that one first, or leave it out with ${option("exclude")} '*lora_*'`;
    throw new RestitchError("invalid", "it has an adapter of its own inside", { file: snapshot.origin, hint });
  }
  const adapter = await adapterIn(apart ?? snapshot, apart && snapshot);

  const baseConfig = await readConfig(snapshot.sideFiles);
  const { model, weights, settings } = await trainedModel(inside.rest, baseConfig, adapter, report);
  const config = baseConfig && { ...baseConfig, ...settings };
  const { stored, base, nameInBase, restore } = align(weights, adapter, config, model);
  const tied = tiedNames(base, config, model);
  const { merged, updates } = applyAdapter(base, adapter, nameInBase, { model: config, dtype, tied }, report);
  if (dtype === undefined) await assertUpdateSurvives(updates, adapter.origin, reading);
  const kept = new Footprint(Array.from(merged.values(), ({ value }) => value));
  for (const entry of weights.values())
    if (entry.value.count > 0 && !kept.meets(entry.value)) report.omit(entry, "replaced by its trained copy");
  const { vocabulary, isUntied } = settleEmbeddings(base, merged, config, tied, adapter, report);
  if (!isUntied) for (const name of base.keys()) if (!stored.has(name)) merged.delete(name);

  const hasNewTokenizer = apart && (await addsToTokenizer(snapshot.sideFiles, apart.sideFiles));
  const sideFiles = new Map(await withTokenizerOf(snapshot.sideFiles, hasNewTokenizer ? apart.sideFiles : new Map()));
  // It would make transformers look for the adapter again.
  sideFiles.delete(ADAPTER_CONFIG_FILE);
  return withEditedConfig({ ...withWeights(snapshot, restore(merged)), sideFiles }, (original) => {
    let text = withTopKeys(original, settings);
    if (vocabulary !== undefined) text = withChangedValue(text, "vocab_size", vocabularyOf(config), vocabulary);
    return isUntied ? withKey(text, "tie_word_embeddings", false) : text;
  });
}

/** `base` is given where the adapter was saved apart from it. */
async function adapterIn(holder: Snapshot, base: Snapshot | undefined): Promise<Adapter> {
  const { origin } = holder;
  const configured = [holder, base].find((it) => it && adapterConfigFile(it));
  // A config names its variant better than tensors can.
  const known = configured ? await readAdapterConfig(configured) : undefined;
  const { factors, trained, rest } = sortWeights(modelWeights(holder), origin);
  if (factors.size === 0) {
    const hint = `To merge an adapter that was saved apart, give its folder: ${option("mergeLora", "ADAPTER")}`;
    throw new RestitchError("invalid", "it holds no LoRA weights", { file: origin, hint: base ? undefined : hint });
  }
  if (!base && ![...rest.keys()].some((name) => factors.has(moduleOf(name)) && !name.endsWith(".bias"))) {
    const hint = `Give the base model as the source, with ${option("mergeLora", origin)}`;
    throw new RestitchError("invalid", "it holds an adapter, and no base model", { file: origin, hint });
  }
  const config = known ?? (await readAdapterConfig(holder));
  const init = String(config.json.init_lora_weights ?? true);
  if (base && !HARMLESS_INIT.test(init)) {
    const reason = `init_lora_weights = "${init}" may have changed the base model, which merging cannot repeat`;
    const hint = "Have peft save it as a plain LoRA, with path_initial_model_for_weight_conversion";
    throw new RestitchError("unsupported", reason, { file: config.file, hint });
  }
  const replacements = base ? new Map([...rest, ...trained]) : trained;
  return { origin, isInside: !base, config, factors, replacements, copies: new Set(trained.keys()) };
}

/** What the config must now say, where the adapter changed the embedding or the head. */
function settleEmbeddings(
  before: Weights,
  after: Weights,
  model: JsonObject | undefined,
  tied: ReadonlySet<string>,
  { config, origin }: Adapter,
  report: Report,
): { vocabulary: number | undefined; isUntied: boolean } {
  const trained = (name: string): Tensor => (after.get(name) as TensorEntry).value;
  const pairs = Array.from(before, ([name, { value }]) => ({ name, old: value, now: trained(name) }));
  const tables = pairs.filter(({ name, old }) => EMBEDDING_OR_HEAD.test(name) && old.shape[0] === vocabularyOf(model));
  const sizes = new Set(tables.map(({ now }) => now.shape[0]));
  if (sizes.size > 1)
    throw new RestitchError("invalid", "it resizes only one of the embedding and the head", { file: origin });
  const [vocabulary] = sizes;

  const sides = pairs.filter(({ name }) => tied.has(name));
  const changed = sides.filter(({ old, now }) => !sameElements(old, now));
  if (changed.length === 0 || sides.every(({ now }) => sameElements(now, sides[0].now)))
    return { vocabulary, isUntied: false };
  if (config.json.ensure_weight_tying && changed.length < tied.size) {
    const reason = "adapters with ensure_weight_tying that store one side of the tie are not supported";
    throw new RestitchError("unsupported", reason, { file: config.file });
  }
  report.warn(
    `the adapter changes ${changed[0].name}, which was tied: the embedding and the head are now stored apart`,
  );
  return { vocabulary, isUntied: true };
}

/** The snapshot with these weights alone, in the container that its weights were in. */
function withWeights(snapshot: Snapshot, weights: Weights): Snapshot {
  const sample = snapshot.entries.find(isWeight) as TensorEntry;
  const entries = Array.from(weights, ([parameter, { value }]) => weightBeside(sample, parameter, value));
  return { ...snapshot, entries, tree: undefined };
}

/** For outputs that a plain model loads, which would ignore LoRA weights and not find those that peft has renamed. */
export async function withoutAdapter(snapshot: Snapshot, report: Report): Promise<Snapshot> {
  const weights = snapshot.entries.filter(isWeight);
  const factor = weights.find(({ name }) => isAdapterName(name));
  const model = await readConfig(snapshot.sideFiles);
  const hasOwnCode = snapshot.naming === "hf" && model?.auto_map !== undefined;
  const isSavedAdapter = snapshot.naming === "hf" && !model && snapshot.sideFiles.has(ADAPTER_CONFIG_FILE);
  if (hasOwnCode || isSavedAdapter) return snapshot;
  if (factor) {
    throw new RestitchError("invalid", "it is a part of a LoRA adapter, which a plain model would ignore", {
      file: snapshot.origin,
      tensor: factor.name,
      hint: `Choose: ${option("mergeLora")} folds the adapter into the weights, and ${option("to", "peft")} writes the adapter alone`,
    });
  }
  if (weights.every(({ name }) => unwrappedName(name) === name)) return snapshot;
  const { rest } = sortWeights(modelWeights(snapshot, report), snapshot.origin);
  const sideFiles = new Map([...snapshot.sideFiles].filter(([name]) => name !== ADAPTER_CONFIG_FILE));
  return { ...withWeights(snapshot, rest), sideFiles };
}
