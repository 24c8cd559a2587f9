// From published names to those of the model in memory, as from_pretrained goes, and back, as save_pretrained does.
import { groupBy } from "../../collections.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { type CompiledRule, compileOptional, compileRules } from "../../rules/compile.ts";
import { bareWeight, type Parameter, weightOf } from "../../rules/parameters.ts";
import { type RuleEffects, runRules } from "../../rules/run.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Weights } from "../weights.ts";
import { ABSENT, fitsShape, KNOWN, lookUp, type TransformersModel } from "./structure.ts";
import type { WeightConversion } from "./table.ts";

/** One submodel's conversion, in one direction. */
interface Scoped {
  /** It applies to names that begin with one of these, and to what follows that. */
  readonly scopes: readonly string[];
  readonly renames: readonly (readonly (readonly [RegExp, string])[])[];
  readonly rules: readonly CompiledRule[];
  readonly conversion: WeightConversion;
}

/** Where a stored tensor goes in the model. */
export interface WeightPlace {
  /** Its name once renamed, and before any rule has cut it or joined it to others. */
  readonly renamed: string;
  /** The tensors of the model that it ends up in. */
  readonly held: readonly string[];
  readonly isConverted: boolean;
  readonly certainty: number;
}

export interface WeightPlaces {
  /** By stored name. One that the model has no place for is not among them. */
  readonly places: ReadonlyMap<string, WeightPlace>;
  /** Whether some tensors have a place only once they are converted. */
  readonly isPublished: boolean;
}

function stepsOf({ table, submodels, module: { prefix } }: TransformersModel, direction: "load" | "save"): Scoped[] {
  const base = prefix ? `${prefix}.` : "";
  const steps = submodels.flatMap(({ module: { conversion: key }, path }): Scoped[] => {
    const isRepeat = submodels.some(
      (it) => it.module.conversion === key && it.path !== path && path.startsWith(it.path),
    );
    if (key === undefined || isRepeat) return [];
    const scope = path.startsWith(base) ? path.slice(base.length) : path;
    const conversion = table.conversions[table.conversionKeys[key]];
    const isTower = direction === "save" && path !== "" && !path.endsWith(conversion.towerPrefix ?? "");
    const renames = [...conversion[direction].renames, ...(isTower ? [[["^", conversion.towerPrefix ?? ""]]] : [])];
    return [scoped(path === "" ? [""] : [base + scope, scope], renames, conversion, direction)];
  });
  const legacy = table.conversions[table.conversionKeys.legacy];
  return direction === "save" ? steps.reverse() : [...steps, scoped([""], legacy.load.renames, legacy, "load")];
}

function scoped(
  scopes: string[],
  renames: readonly (readonly (readonly string[])[])[],
  conversion: WeightConversion,
  direction: "load" | "save",
): Scoped {
  return {
    scopes,
    conversion,
    renames: renames.map((choices) => choices.map(([from, to]) => [new RegExp(from), to] as const)),
    rules: compileOptional(conversion[direction].rules),
  };
}

const scopeOf = ({ scopes }: Scoped, name: string): string | undefined => scopes.find((it) => name.startsWith(it));

function afterRenames(steps: readonly Scoped[], original: string): string {
  let name = original;
  for (const step of steps) {
    for (const choices of step.renames) {
      const scope = scopeOf(step, name);
      if (scope === undefined) break;
      const rest = name.slice(scope.length);
      const choice = choices.find(([from]) => from.test(rest));
      if (choice) name = scope + rest.replace(...choice);
    }
  }
  return name;
}

/** The names of what the rules make of one tensor. Of numbered parts, only the first. */
function afterRules(steps: readonly Scoped[], original: string): string[] {
  let names = [original];
  for (const { from, to, index } of steps.flatMap((it) => (scopeOf(it, original) === undefined ? [] : it.rules))) {
    names = names.flatMap((name) => {
      const captures = from.map((template) => template.match(name)).find(Boolean);
      return captures ? to.map((template) => template.fill(new Map([[index ?? "", "0"], ...captures]))) : [name];
    });
  }
  return names;
}

/** Takes any mixture of the two namings, such as transformers 4 holds. */
export function place(model: TransformersModel, names: Iterable<string>): WeightPlaces {
  const steps = stepsOf(model, "load");
  const base = `${model.module.prefix}.`;
  const asItIs = (renamed: string): WeightPlace => {
    return { renamed, held: [renamed], isConverted: false, certainty: lookUp(model, renamed).certainty };
  };
  const loaded = (name: string): WeightPlace => {
    let best: WeightPlace | undefined;
    for (const each of new Set([afterRenames(steps, name), name])) {
      for (const renamed of [each, base + each, ...(each.startsWith(base) ? [each.slice(base.length)] : [])]) {
        const held = afterRules(steps, renamed);
        const converted = { renamed, held, isConverted: true, certainty: lookUp(model, held[0]).certainty };
        for (const it of held[0] === renamed ? [asItIs(renamed)] : [converted, asItIs(renamed)])
          if (!best || it.certainty > best.certainty) best = it;
        if (best?.certainty === KNOWN) return best;
      }
    }
    return best as WeightPlace;
  };
  const both = Array.from(names, (name) => ({ name, kept: asItIs(name), moved: loaded(name) }));
  const isPublished = both.some(({ kept, moved }) => moved.certainty > kept.certainty);
  const places = both
    .filter(({ moved }) => moved.certainty !== ABSENT)
    .map(({ name, kept, moved }) => [name, !isPublished && kept.certainty === KNOWN ? kept : moved] as const);
  return { places: new Map(places), isPublished };
}

/** Why this model's weights cannot change their naming, if they cannot. */
export function obstacleTo(model: TransformersModel): string | undefined {
  const step = stepsOf(model, "load").find(({ conversion }) => conversion.unsupported)?.conversion.unsupported;
  return (
    step && `transformers converts a ${model.config.model_type} model's weights by ${step}, for which there is no rule`
  );
}

/** Runs each step's rules on those of `parameters` that are in its scope. */
function converted(steps: readonly Scoped[], parameters: readonly Parameter[], effects?: RuleEffects): Parameter[] {
  let current = [...parameters];
  for (const step of steps) {
    const byScope = groupBy(current, ({ name }) => scopeOf(step, name) !== undefined);
    try {
      current = [...(byScope.get(false) ?? []), ...runRules(step.rules, byScope.get(true) ?? [], effects)];
    } catch (error) {
      throw error instanceof RestitchError ? withoutInterimNames(error, step.rules) : error;
    }
  }
  return current;
}

/** Between two of the table's rules, expert 1 of a stack is `NAME#1#`. No checkpoint has that name. */
function withoutInterimNames(error: RestitchError, rules: readonly CompiledRule[]): RestitchError {
  const { code, reason, file, tensor, hint } = error;
  const indexed = (text: string): string => text.replace(/#(\d+)#/g, "[$1]");
  const parts = rules.flatMap(({ verb, from, to }) => {
    const captures = verb === "concat" && tensor?.includes("#") && to[0].match(tensor);
    return captures ? from[0].fill(captures) : [];
  });
  return new RestitchError(code, indexed(reason), { file, tensor: parts[0] ?? (tensor && indexed(tensor)), hint });
}

/** The parameters in three: those that loading converts, those that it at most renames, and those that it ignores. */
function sorted(model: TransformersModel, parameters: readonly Parameter[]): Parameter[][] {
  const names = parameters.map(({ name }) => name);
  const { places } = place(model, names);
  const sorts: Parameter[][] = [[], [], []];
  for (const parameter of parameters) {
    const found = places.get(parameter.name);
    sorts[found ? Number(!found.isConverted) : 2].push({ ...parameter, name: found?.renamed ?? parameter.name });
  }
  return sorts;
}

/** Some models were published with their stacked experts transposed, and only the shapes that a config gives tell. */
export function rightWayRound(
  parameters: readonly Parameter[],
  endings: readonly string[],
  shapeOf: (name: string) => Parameters<typeof fitsShape>[0] | undefined,
  effects?: RuleEffects,
): Parameter[] {
  return parameters.flatMap((parameter) => {
    const { name } = parameter;
    const shape = weightOf(parameter)?.shape;
    const wanted = endings.some((ending) => name.endsWith(ending)) && shapeOf(name);
    if (!wanted || !shape || fitsShape(wanted, shape) || !fitsShape(wanted, [shape[0], shape[2], shape[1]]))
      return [parameter];
    return runRules(compileRules([{ transpose: "*", order: [0, 2, 1] }]), [parameter], effects);
  });
}

/** As the model's `state_dict()` has them, but for tied weights. Tensors that it has no place for keep their names. */
function toMemory(model: TransformersModel, parameters: readonly Parameter[], effects?: RuleEffects): Parameter[] {
  const [toConvert, renamed, ignored] = sorted(model, parameters);
  const steps = stepsOf(model, "load");
  const endings = steps.flatMap(({ conversion }) => conversion.eitherWayRound ?? []);
  const turned = rightWayRound(renamed, endings, (name) => lookUp(model, name).shape, effects);
  return distinct([...turned, ...converted(steps, toConvert, effects), ...ignored]);
}

/** As `save_pretrained` writes them, but for tied weights. */
function toPublished(model: TransformersModel, parameters: readonly Parameter[], effects?: RuleEffects): Parameter[] {
  const steps = stepsOf(model, "save");
  const [unconverted, held, ignored] = sorted(model, parameters);
  const stored = [...unconverted, ...converted(steps, held, effects)];
  return distinct([...stored.map((it) => ({ ...it, name: afterRenames(steps, it.name) })), ...ignored]);
}

export const parametersIn = (naming: "hf" | "transformers") => (naming === "hf" ? toPublished : toMemory);

/** The same for weights alone. One that is made of several has the first one's entry, with another value. */
export function weightsIn(naming: "hf" | "transformers", model: TransformersModel, weights: Weights): Weights {
  const entries = [...weights.values()];
  const parameters = Array.from(weights, ([name, { value }], position) => bareWeight(name, value, position));
  return new Map(
    parametersIn(naming)(model, parameters).map((parameter) => {
      const [{ position, value }] = parameter.fields.values();
      const entry = entries[position];
      return [parameter.name, entry.value === value ? entry : { ...entry, value: value as Tensor }];
    }),
  );
}

/** For a weight that is published whole. */
export function publishedName(model: TransformersModel, held: string): string {
  return afterRenames(stepsOf(model, "save"), held);
}

function distinct(parameters: Parameter[]): Parameter[] {
  const names = new Set<string>();
  const twice = parameters.find(({ name }) => names.size === names.add(name).size);
  if (!twice) return parameters;
  const hint = `Leave one out with ${option("exclude")}`;
  throw new RestitchError("invalid", "it is stored twice, under different names", { tensor: twice.name, hint });
}
