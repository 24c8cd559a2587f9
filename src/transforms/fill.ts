// Takes from a base model the weights that a save lacks: frozen ones, a vision tower, multi-token-prediction layers.

import { abridged } from "../collections.ts";
import { RestitchError } from "../errors.ts";
import { listed } from "../models/fit.ts";
import { readConfig } from "../models/model-files.ts";
import { type Naming, torchtitanRelease } from "../models/naming.ts";
import { isQuantized } from "../models/quantized.ts";
import { restoreTies } from "../models/ties.ts";
import { classesLike, findModel } from "../models/transformers/model.ts";
import { obstacleTo, parametersIn, place, weightsIn } from "../models/transformers/names.ts";
import { KNOWN, lookUp, type TransformersModel } from "../models/transformers/structure.ts";
import { modelWeights, type Weights, weightBeside, withoutWrappers } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { Report } from "../state/report.ts";
import { parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { formatShape, sameShape } from "../tensor/box.ts";
import type { FloatDType } from "../tensor/dtype.ts";
import { castWeights } from "./cast-weights.ts";
import { rewriteModel } from "./rename-transformers.ts";
import type { RewriteContext } from "./rewrite.ts";

/** The base's weights as the options would have the trained ones. */
export async function asBase(
  opened: Snapshot,
  options: { dequantize?: boolean; dtype?: FloatDType },
): Promise<Snapshot> {
  const { dequantize, dtype } = options;
  let base = opened;
  if (isQuantized(modelWeights(base))) {
    if (!dequantize) return base;
    base = await (await import("./dequantize.ts")).dequantize(base, base.entries, dtype, new Report());
  }
  return dtype === undefined ? base : castWeights(base, dtype, base.entries, new Report());
}

/** `naming` is the one that the output is to have, if it is bound to one. */
export async function fill(
  given: Snapshot,
  base: Snapshot,
  naming: Naming | undefined,
  context: RewriteContext,
): Promise<Snapshot> {
  const { report } = context;
  if (naming === "megatron" || torchtitanRelease(naming)) {
    const hint = `Fill with ${option("to", "hf")}, and convert that`;
    const reason = `${option("fillFrom")} cannot supply weights under ${naming}'s names`;
    throw new RestitchError("unsupported", reason, { hint });
  }
  const [config, baseConfig] = await Promise.all([given, base].map(({ sideFiles }) => readConfig(sideFiles)));
  if (baseConfig && config?.model_type !== baseConfig.model_type) {
    const reason = `it is a ${baseConfig.model_type} model, and the config is for ${config?.model_type}`;
    const hint = `To put a language model back into its multimodal base, pass ${option("config", base.origin)} too`;
    throw new RestitchError("invalid", reason, { file: base.origin, hint });
  }
  const offered = modelWeights(base);
  const found = await findModel(config, [...offered.keys()]);
  const model = found && !obstacleTo(found) ? found : undefined;
  const snapshot = model ? await intoLanguageModel(given, model, context) : given;

  const own = modelWeights(snapshot);
  const [trained, all] = [own, offered].map((it) => (model ? weightsIn("hf", model, it) : it));
  const covered = restoreTies(trained, config, new Report(), model);
  assertSameModel(trained, all, base.origin, report);
  const isReplaced = model && replacedHeadTest(model, own);
  const lacking: Weights = new Map([...all].filter(([name]) => !covered.has(name) && !isReplaced?.(name)));
  if (isQuantized(lacking) && !isQuantized(trained)) {
    const hint = `Pass ${option("dequantize")}, or fill from an unquantized copy of the base`;
    const reason = "its weights are quantized, and the trained ones are not";
    throw new RestitchError("invalid", reason, { file: base.origin, hint });
  }
  const kinds = abridged([...new Set(Array.from(lacking.keys(), moduleKind))]);
  if (lacking.size > 0) report.warn(`filled ${lacking.size} weights from ${base.origin}: ${kinds}`);
  else report.warn(`${base.origin} had no weight to fill in`);

  // Where the model is known, the check of the config finds what is still missing.
  const unsavedWeights = snapshot.unsavedWeights?.filter((name) => !model && !lacking.has(withoutWrappers(name)));
  const filled = { ...withAdded(snapshot, own, lacking), unsavedWeights };
  if (!model) return filled;
  const isPublished = naming ? naming === "hf" : place(model, own.keys()).isPublished;
  const change = parametersIn(isPublished ? "hf" : "transformers");
  return rewriteModel(filled, context, (parameters, effects) => change(model, parameters, effects));
}

/** A language model that was trained apart from its multimodal base has other names inside that. */
async function intoLanguageModel(
  snapshot: Snapshot,
  model: TransformersModel,
  context: RewriteContext,
): Promise<Snapshot> {
  const inner = model.submodels.find(({ config }) => config === model.config.text_config);
  const names = [...modelWeights(snapshot).keys()];
  if (!inner || inner.path === "") return snapshot;
  const hasHead = inner.module.members.lm_head !== undefined;
  const moved = (name: string): string => (hasHead ? inner.path + name : name.replace(/^model\./, inner.path));
  const known = (spelled: string[]): number =>
    [...place(model, spelled).places.values()].filter(({ certainty }) => certainty === KNOWN).length;
  if (known(names.map(moved)) <= known(names)) return snapshot;
  return rewriteModel(snapshot, context, (parameters) => parameters.map((it) => ({ ...it, name: moved(it.name) })));
}

/** Under other names the trained weights would lie unused beside a whole copy of the base. */
function assertSameModel(trained: Weights, base: Weights, file: string, report: Report): void {
  const foreign = [...trained.keys()].filter((name) => !base.has(name)).map((name) => ({ name }));
  const layered = foreign.filter(({ name }) => /\.\d+\./.test(name));
  const sharesLayer = [...base.keys()].some((it) => /\.\d+\./.test(it) && trained.has(it));
  if (foreign.length === trained.size || (layered.length > 0 && !sharesLayer)) {
    const reason = `it has no ${listed(layered.length > 0 ? layered : foreign)}, so the trained weights would not replace its own`;
    const hint = `Give them the base's names with ${option("stripPrefix")} or ${option("rules")}`;
    report.refuseUnlessAllowed("misfit", reason, { file, hint });
  }
  for (const [name, { value }] of trained) {
    const shape = base.get(name)?.value.shape;
    // The embedding and the head may have grown, and a quantized base has shapes of its own.
    if (!shape || sameShape(shape, value.shape) || !/\.\d+\./.test(name) || base.get(name)?.value.dtype.includes("int"))
      continue;
    const reason = `its shape is ${formatShape(shape)} here and ${formatShape(value.shape)} as trained, so this is another model`;
    report.refuseUnlessAllowed("misfit", reason, { file, tensor: name });
    return;
  }
}

/** Where the trained model has another head, such as a reward model's, tells the names of the base's. */
function replacedHeadTest(model: TransformersModel, own: Weights): ((name: string) => boolean) | undefined {
  const placesAll = (it: TransformersModel): boolean => place(it, own.keys()).places.size === own.size;
  const trained = placesAll(model) ? undefined : classesLike(model).find(placesAll);
  return trained && ((name) => lookUp(model, name).certainty === KNOWN && place(trained, [name]).places.size === 0);
}

/** Such as `model.layers.*.mlp`. */
function moduleKind(name: string): string {
  return (/^.*?\.\d+\.[^.]+/.exec(name)?.[0] ?? name.replace(/\.[^.]+$/, "")).replace(/\.\d+\./, ".*.");
}

/** The snapshot with `added` in the container, and under the wrappers, that its own weights have. */
function withAdded(snapshot: Snapshot, own: Weights, added: Weights): Snapshot {
  const [[name, sample]] = own;
  const outer = withoutWrappers(parameterOf(sample)).slice(0, -name.length);
  const entries = Array.from(added, ([each, { value }]) => weightBeside(sample, outer + each, value));
  return { ...snapshot, entries: [...snapshot.entries, ...entries], tree: undefined };
}
