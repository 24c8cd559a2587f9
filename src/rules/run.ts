// Runs rules over parameters.

import { groupBy } from "../collections.ts";
import type { Slot } from "../engine/plan.ts";
import { errorsAbout, RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { Entry } from "../state/entry.ts";
import { MASTER } from "../state/optimizer.ts";
import { repr } from "../state/repr.ts";
import type { FloatDType } from "../tensor/dtype.ts";
import { cast, Tensor } from "../tensor/tensor.ts";
import { type CompiledRule, joins } from "./compile.ts";
import { ParameterList } from "./parameter-list.ts";
import { entryFor, type Parameter, type ParameterField } from "./parameters.ts";
import type { Captures } from "./template.ts";
import { change, countParts, cut, join, plusConstant } from "./transforms.ts";

/** What running rules leaves for the caller to report or to check. */
export class RuleEffects {
  readonly dropped: Entry[] = [];
  readonly merged: Entry[] = [];
  /** Tensors that became one, which is right only if their values are equal. */
  readonly duplicates: { kept: Slot; removed: Slot }[] = [];
  /** Whether anything was done beyond renaming and casting. */
  restructured = false;
}

const weightsOnlyHint = (): string => `Pass ${option("weightsOnly")} to leave the optimizer behind`;

export function runRules(
  rules: readonly CompiledRule[],
  parameters: readonly Parameter[],
  effects = new RuleEffects(),
): readonly Parameter[] {
  const list = new ParameterList(parameters);
  for (const rule of rules) errorsAbout({ file: rule.where }, () => runRule(rule, list, effects));
  return list.filter();
}

/** A generated mapping has a rule for each tensor, so a rule that spells its names out looks them up. */
function matchesOf({ from }: CompiledRule, list: ParameterList): Match[] {
  const found = from.every(({ keys }) => keys.size === 0)
    ? list.named(from.map(({ text }) => text))
    : list.filter(({ name }) => from.some((template) => template.match(name)));
  return found.map((parameter) => {
    const template = from.length === 1 ? from[0] : from.find((it) => it.match(parameter.name));
    return { parameter, captures: template?.match(parameter.name) as Captures };
  });
}

function runRule(rule: CompiledRule, list: ParameterList, effects: RuleEffects): void {
  const matches = matchesOf(rule, list);
  if (matches.length === 0) {
    if (rule.optional) return;
    throw unmatched(rule, list.filter());
  }
  effects.restructured ||= rule.verb !== "rename" && rule.verb !== "cast";
  if (rule.verb === "merge") {
    mergeCopies(rule, list, matches, effects);
    return;
  }

  const made = new Map<Parameter, Parameter[]>(matches.map(({ parameter }) => [parameter, []]));
  const make = (from: Parameter, action: () => Parameter[]): unknown =>
    made.set(from, errorsAbout({ tensor: from.name }, action));
  if (joins(rule)) {
    for (const [name, group] of groupBy(matches, ({ captures }) => rule.to[0].fill(captures)))
      make(group[0].parameter, () => [joined(rule, name, group, effects)]);
  } else {
    for (const { parameter, captures } of matches) make(parameter, () => rewritten(rule, parameter, captures, effects));
  }
  list.replace(made);
  const [clash] = list.clashes;
  if (clash !== undefined) throw new RestitchError("invalid", "two tensors would have this name", { tensor: clash });
}

interface Match {
  readonly parameter: Parameter;
  readonly captures: Captures;
}

function unmatched({ from: [template] }: CompiledRule, parameters: readonly Parameter[]): RestitchError {
  const contained = parameters.find(({ fields }) =>
    [...fields.values()].some(
      ({ source }) => source?.entry.name !== source?.parameter && source && template.match(source.entry.name),
    ),
  );
  const hint = contained
    ? `Rules name a weight as its model does, without the containers around it: ${JSON.stringify(contained.name)}`
    : `A pattern must match a whole name, such as ${JSON.stringify(parameters[0]?.name ?? "")}; or add optional: true`;
  return new RestitchError("not-found", `no tensor matches ${JSON.stringify(template.text)}`, { hint });
}

/** Under their present names, because a part that was split off is not its whole source. */
function entriesIn({ name, fields }: Parameter): Entry[] {
  return [...fields.values()].flatMap(({ source, value }) => (source ? [entryFor(name, value, source)] : []));
}

/** The tensor of a field that is reshaped with its weight. */
function tensorIn({ kind, value, source }: ParameterField): Tensor | undefined {
  if (kind !== "opaque") return kind === "label" ? undefined : (value as Tensor);
  const reason = `its state ${JSON.stringify(source?.entry.name)} has another shape, so it cannot follow`;
  throw new RestitchError("unsupported", reason, { hint: weightsOnlyHint() });
}

function rewritten(rule: CompiledRule, parameter: Parameter, captures: Captures, effects: RuleEffects): Parameter[] {
  const { verb, to, index } = rule;
  const fields = [...parameter.fields];
  if (verb === "drop") {
    effects.dropped.push(...entriesIn(parameter));
    return [];
  }
  if (verb === "split" || verb === "unstack") {
    const tensors = fields.map(([, field]) => tensorIn(field));
    const first = tensors.find((tensor) => tensor !== undefined);
    if (!first) throw new RestitchError("invalid", "only its optimizer settings are left", { hint: weightsOnlyHint() });
    const count = countParts(rule, first);
    const parts = tensors.map((tensor) => tensor && cut(rule, tensor, count));
    return Array.from({ length: count }, (_, part) => ({
      name: index ? to[0].fill(new Map(captures).set(index, String(part))) : to[part].fill(captures),
      fields: new Map(fields.map(([key, field], at) => [key, { ...field, value: parts[at]?.[part] ?? field.value }])),
    }));
  }
  const name = to[0].fill(captures);
  if (verb === "rename") return [{ ...parameter, name }];
  if (verb === "copy") return [parameter, { ...parameter, name }];
  if (verb === "add") return [{ name, fields: shifted(name, parameter, rule.value as number, effects) }];
  const changed = fields.map(([key, field]): [string, ParameterField] => {
    const tensor = verb === "cast" && field.kind !== "weight" ? undefined : tensorIn(field);
    return [key, tensor ? { ...field, value: change(rule, tensor) } : field];
  });
  return [{ name, fields: new Map(changed) }];
}

/** Adds to a weight and its master, of which it stays the rounding. Gradients do not change, so neither do moments. */
function shifted(name: string, { fields }: Parameter, value: number, effects: RuleEffects): Parameter["fields"] {
  const isMaster = ({ source }: ParameterField): boolean =>
    source?.entry.role?.kind === "optimizer" && source.entry.role.state === MASTER;
  const master = [...fields.values()].find(isMaster);
  for (const { kind, source } of fields.values())
    if (master && source && kind === "weight") effects.merged.push(source.entry);
  const sum = (field: ParameterField): Tensor =>
    cast(plusConstant(name, tensorIn(master ?? field) as Tensor, value), (field.value as Tensor).dtype as FloatDType);
  return new Map(
    Array.from(fields, ([key, it]) => [key, it.kind === "weight" || isMaster(it) ? { ...it, value: sum(it) } : it]),
  );
}

function joined(rule: CompiledRule, name: string, group: readonly Match[], effects: RuleEffects): Parameter {
  const { from, index } = rule;
  const count = index ? (rule.count ?? rule.sizes?.length ?? group.length) : from.length;
  const byName = new Map(group.map(({ parameter }) => [parameter.name, parameter]));
  const parts = Array.from({ length: count }, (_, at) => {
    const wanted = index
      ? from[0].fill(new Map(group[0].captures).set(index, String(at)))
      : from[at].fill(group[0].captures);
    const part = byName.get(wanted);
    if (!part) throw new RestitchError("not-found", `it is missing, and ${name} needs it`, { tensor: wanted });
    return part;
  });
  const extra = group.length > count && group.find(({ parameter }) => !parts.includes(parameter));
  if (extra) throw new RestitchError("invalid", `${name} has no room for it`, { tensor: extra.parameter.name });

  const fields = new Map<string, ParameterField>();
  for (const key of new Set(parts.flatMap((part) => [...part.fields.keys()]))) {
    const alike = parts.map((part) => {
      const field = part.fields.get(key);
      if (field) return field;
      const reason = `it lacks ${key}, which the other parts of ${name} have`;
      throw new RestitchError("invalid", reason, { tensor: part.name, hint: weightsOnlyHint() });
    });
    const tensors = alike.map(tensorIn).filter((tensor) => tensor !== undefined);
    if (tensors.length === 0) for (const field of alike.slice(1)) requireEqual(key, alike[0], field, effects);
    fields.set(key, tensors.length > 0 ? { ...alike[0], value: join(rule, tensors, name) } : alike[0]);
  }
  return { name, fields };
}

/** A copy with no original beside it takes the original's name. */
function mergeCopies({ to }: CompiledRule, list: ParameterList, copies: readonly Match[], effects: RuleEffects): void {
  list.replace(new Map(copies.map(({ parameter }) => [parameter, []])));
  for (const { parameter, captures } of copies) {
    const name = to[0].fill(captures);
    const kept = list.named([name]).at(0);
    const fields = new Map(kept?.fields);
    for (const [key, field] of parameter.fields) {
      const original = fields.get(key);
      if (original) errorsAbout({ tensor: parameter.name }, () => requireEqual(key, original, field, effects));
      if (original && field.source) effects.merged.push(field.source.entry);
      fields.set(key, original ?? field);
    }
    if (kept) list.replace(new Map([[kept, [{ name, fields }]]]));
    else list.append({ name, fields });
  }
}

function requireEqual(key: string, kept: ParameterField, removed: ParameterField, effects: RuleEffects): void {
  const [a, b] = [kept.value, removed.value];
  if (a instanceof Tensor && b instanceof Tensor) {
    const [first, second] = [kept, removed].map(({ source }) => source?.entry.name ?? key);
    effects.duplicates.push({ kept: { name: first, tensor: a }, removed: { name: second, tensor: b } });
  } else if (a !== b && repr(a) !== repr(b)) {
    const reason = `it is joined with a tensor that differs in ${key} (${repr(a)} and ${repr(b)})`;
    throw new RestitchError("invalid", reason, { hint: weightsOnlyHint() });
  }
}
