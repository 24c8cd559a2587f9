// Between a published folder's names and those of the model in memory, for any architecture in the table.
import { RestitchError } from "../errors.ts";
import { tryRules } from "../models/config.ts";
import { faultsOfWeights, misfitOf } from "../models/fit.ts";
import { readConfig } from "../models/model-files.ts";
import { isQuantized } from "../models/quantized.ts";
import { findModel } from "../models/transformers/model.ts";
import { obstacleTo, parametersIn, place, weightsIn } from "../models/transformers/names.ts";
import type { TransformersModel } from "../models/transformers/structure.ts";
import { tiesByPattern } from "../models/transformers/ties.ts";
import { modelWeights, type Weights } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { type Parameter, regroup, weightOf } from "../rules/parameters.ts";
import { RuleEffects } from "../rules/run.ts";
import type { Report } from "../state/report.ts";
import { parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Renaming } from "./rename.ts";
import { type RewriteContext, settle } from "./rewrite.ts";

/** The weights may have either naming, or a mixture. Where the model is unknown they keep their names. */
export async function renameForTransformers(
  snapshot: Snapshot,
  { from, to, isNamed }: Pick<Renaming, "from" | "to" | "isNamed">,
  context: RewriteContext,
): Promise<Snapshot> {
  const config = await readConfig(snapshot.sideFiles);
  const weights = modelWeights(snapshot);
  const names = [...weights.keys()];
  const model = await findModel(config, names);
  if (!model || isQuantized(weights)) {
    const hasOtherForm = from !== to && (from !== "hf" || names.some((name) => /\.experts\.\d/.test(name)));
    const unknown = config
      ? `this ${config.model_type} model's other form is not known`
      : `there is no config (pass ${option("config")})`;
    const why = model ? "they are quantized" : unknown;
    const form = from === "hf" ? "separate" : "fused";
    if (hasOtherForm && isNamed)
      throw new RestitchError("unsupported", `its experts must stay ${form}, because ${why}`, { hint: tryRules() });
    if (hasOtherForm) context.report.warn(`experts were left ${form}, because ${why}`);
    return snapshot;
  }
  // A folder keeps the spelling that it was published with, even one that transformers would no longer write.
  if (to === "hf" && snapshot.naming === "hf" && place(model, names).isPublished) return snapshot;
  const obstacle = obstacleTo(model);
  if (obstacle) {
    if (to !== "hf" || snapshot.naming !== "hf")
      context.report.refuseUnlessAllowed("misfit", obstacle, { hint: tryRules() });
    return snapshot;
  }
  if (to === "transformers" && tiesByPattern(model)) {
    const reason = `a ${config?.model_type} model shares weights among its layers, and their other names are not known`;
    context.report.refuseUnlessAllowed("misfit", reason, { hint: tryRules() });
  }
  const naming = to === "hf" ? to : "transformers";
  // A folder may have its vision tower with or without `vision_model`, and keeps what it has.
  const spellings = (name: string): string[] =>
    snapshot.naming === "hf" && to === "hf" ? [name, name.replace(".vision_model.", ".")] : [name];
  const renamed = [...weightsIn(naming, model, weights)];
  if (renamed.every(([name, entry]) => spellings(name).some((it) => weights.get(it) === entry))) return snapshot;
  if (to === "transformers") assertStacksComplete(model, weights, context.report);
  return rewriteModel(snapshot, context, (parameters, effects) => parametersIn(naming)(model, parameters, effects));
}

/** Rules stack however many experts they find, so each stack is checked against the config first. */
function assertStacksComplete(model: TransformersModel, weights: Weights, report: Report): void {
  const joined = new Set(
    [...place(model, weights.keys()).places.values()].flatMap((it) => (it.isConverted ? it.held : [])),
  );
  const faults = joined.size > 0 ? faultsOfWeights(model, weights).filter(({ name }) => joined.has(name)) : [];
  const misfit = misfitOf(model, faults);
  if (misfit) report.refuseUnlessAllowed("misfit", misfit.reason, { hint: misfit.hint });
}

/** Runs `change` on the parameters, under the names that the model itself gives them. */
export async function rewriteModel(
  snapshot: Snapshot,
  context: RewriteContext,
  change: (parameters: readonly Parameter[], effects: RuleEffects) => readonly Parameter[],
): Promise<Snapshot> {
  const names = new Map(Array.from(modelWeights(snapshot), ([name, entry]) => [parameterOf(entry), name]));
  const regrouped = regroup(snapshot);
  // A group may still list a weight that the selection left out.
  const parameters = regrouped.parameters
    .filter((parameter) => weightOf(parameter) || [...parameter.fields.values()].some(({ kind }) => kind !== "label"))
    .map((parameter) => ({ ...parameter, name: names.get(parameter.name) ?? parameter.name }));
  const effects = new RuleEffects();
  const changed = change(parameters, effects);
  await settle(effects, regrouped, "not a trained weight: the model makes its own", context);
  return regrouped.restore(changed);
}
