// Takes a model's parameters from one naming to another, by way of the published names.

import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type CompiledRule, compileOptional, compileRules, reversed } from "../rules/compile.ts";
import { bareWeight, type Parameter, weightOf } from "../rules/parameters.ts";
import { type RuleEffects, runRules } from "../rules/run.ts";
import { formatShape, type Shape, sameShape } from "../tensor/box.ts";
import { symbolic } from "../tensor/tensor.ts";
import { LANGUAGE_MODEL } from "./blocks/vision.ts";
import { type Model, tryRules } from "./config.ts";
import { normalizeTorchtitan } from "./families/torchtitan.ts";
import { HEAD } from "./family.ts";
import { megatronShapes, normalizeMegatron } from "./megatron/weights.ts";
import { type Naming, torchtitanRelease } from "./naming.ts";
import { rightWayRound } from "./transformers/names.ts";

const HEADS = [HEAD, "output_layer.weight", `${LANGUAGE_MODEL}output_layer.weight`, "output.weight"];

/** From the published names. */
function rulesTo(naming: Naming, { family, architecture, obstacles }: Model): CompiledRule[] {
  if (naming === "hf") return [];
  const release = torchtitanRelease(naming);
  const reordered = release && obstacles.find((it) => it.startsWith("rope_interleave"));
  if (reordered) throw new RestitchError("unsupported", `${reordered}, and torchtitan rotates other pairs of rows`);
  const rules = release
    ? family.rules.torchtitan?.(architecture, release)
    : family.rules[naming as "megatron" | "transformers"]?.(architecture);
  if (rules || naming === "transformers") return compileRules(rules ?? []);
  throw new RestitchError("unsupported", `${naming}'s names are not known for ${family.modelType}`, {
    hint: tryRules(),
  });
}

/** Every weight that the model has under this naming. */
export function shapesOf(model: Model, naming: Naming): Map<string, Shape> {
  const shapes = megatronShapes(model.architecture);
  if (naming === "megatron") return shapes;
  const parameters = Array.from(shapes, ([name, shape]) => bareWeight(name, symbolic(name, "float32", shape)));
  const named = runRules([...reversed(rulesTo("megatron", model)), ...rulesTo(naming, model)], parameters);
  return new Map(named.map((parameter) => [parameter.name, weightOf(parameter)?.shape as Shape]));
}

/** Refuses weights that the model does not have, or has in another shape, and any that are missing. */
function assertShapes(parameters: readonly Parameter[], model: Model, expected: Map<string, Shape>): void {
  const found = new Map(parameters.map((parameter) => [parameter.name, weightOf(parameter)?.shape]));
  const subject = `this ${model.family.modelType} model`;
  const missing = [...expected.keys()].filter(
    (name) => !found.get(name) && !(model.architecture.tied && HEADS.includes(name)),
  );
  const strays = [...found.keys()].filter((name) => !expected.has(name));
  const andOthers = (names: readonly string[]): string => (names.length > 1 ? ` (and ${names.length - 1} more)` : "");
  if (strays.length > 0) {
    const lacking = missing.length > 0 ? `, and lacks ${JSON.stringify(missing[0])}${andOthers(missing)}` : "";
    throw new RestitchError("invalid", `${subject} has no such tensor${andOthers(strays)}${lacking}`, {
      tensor: strays[0],
      hint: strays.some((name) => /_(scale(_inv|s)?|blocks)$/.test(name))
        ? `Pass ${option("dequantize")} to multiply the weights by their scales`
        : `Rename it with ${option("rules")}, or leave it out with ${option("exclude")}`,
    });
  }
  if (missing.length > 0) {
    const reason = `${subject} needs it${andOthers(missing)}, and it is missing`;
    const hint = `Check the config, or supply it with ${option("rules")}`;
    throw new RestitchError("not-found", reason, { tensor: missing[0], hint });
  }
  for (const [name, shape] of found) {
    const wanted = expected.get(name) as Shape;
    if (!shape || sameShape(shape, wanted)) continue;
    const reason = `its shape is ${formatShape(shape)}, and ${subject} needs ${formatShape(wanted)}`;
    throw new RestitchError("invalid", reason, { tensor: name, hint: "Check that the config is this model's" });
  }
}

export function translate(
  parameters: readonly Parameter[],
  model: Model,
  from: Naming,
  to: Naming,
  effects: RuleEffects,
): readonly Parameter[] {
  const { family, architecture } = model;
  const release = torchtitanRelease(from);
  const normalize =
    from === "megatron" ? normalizeMegatron(architecture) : release ? normalizeTorchtitan(release) : family.normalize;
  const copies = family.copies?.(architecture) ?? [];
  // Qwen3.5 is published with the decoder's experts stacked, and with those for multi-token prediction apart.
  const stacking = from === "transformers" ? family.rules.transformers?.(architecture) : undefined;
  const tolerated = [...normalize, ...(stacking ?? []).filter((rule) => !("transpose" in rule))];
  const renamed = runRules([...compileOptional(tolerated), ...reversed(compileOptional(copies))], parameters, effects);
  const shapes = shapesOf(model, from);
  const normalized = rightWayRound(
    renamed,
    family.eitherWayRound?.(architecture) ?? [],
    (name) => shapes.get(name),
    effects,
  );
  assertShapes(normalized, model, shapes);

  const untie = architecture.tied ? reversed(compileOptional([{ copy: family.embedding, to: HEAD }])) : [];
  const published = [...runRules([...reversed(rulesTo(from, model)), ...untie], normalized, effects)];
  // A state dict lists a tied weight under both its names, and an optimizer under the first.
  const listsHead = architecture.tied && (to === "transformers" || torchtitanRelease(to));
  for (const { copy, to: name } of listsHead ? [{ copy: family.embedding, to: HEAD }] : to === "hf" ? copies : []) {
    const { fields } = published.find((it) => it.name === copy) as Parameter;
    published.push({ name, fields: new Map([...fields].filter(([, { kind }]) => kind === "weight")) });
  }
  return runRules(rulesTo(to, model), published, effects);
}
