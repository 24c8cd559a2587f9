// Runs steps over parameters.
import { RestitchError, withDetails } from "../errors.ts";
import type { Entry } from "../state/entry.ts";
import { repr } from "../state/repr.ts";
import { Tensor } from "../tensor/tensor.ts";
import { entryFor, type Facet, type Parameter } from "./parameters.ts";
import { joins, type Step } from "./compile.ts";
import type { Captures } from "./template.ts";
import { change, countParts, cut, join } from "./transforms.ts";

/** Two tensors that became one, which is right only if their values are equal. */
export interface Duplicate {
  readonly kept: { readonly name: string; readonly tensor: Tensor };
  readonly removed: { readonly name: string; readonly tensor: Tensor };
}

/** What running steps leaves for the caller to report or to check. */
export class Findings {
  readonly dropped: Entry[] = [];
  readonly merged: Entry[] = [];
  readonly duplicates: Duplicate[] = [];
  /** Whether anything was done beyond renaming and casting. */
  restructured = false;
}

const WEIGHTS_ONLY = "Pass --weights-only to leave the optimizer behind";

export function runSteps(
  steps: readonly Step[],
  parameters: readonly Parameter[],
  findings = new Findings(),
): readonly Parameter[] {
  let current = parameters;
  for (const step of steps) {
    try {
      current = runStep(step, current, findings);
    } catch (error) {
      throw withDetails(error, { file: step.where });
    }
  }
  return current;
}

function runStep(step: Step, parameters: readonly Parameter[], findings: Findings): readonly Parameter[] {
  const matches = new Map<Parameter, Match>();
  for (const parameter of parameters) {
    for (const [place, template] of step.from.entries()) {
      const captures = template.match(parameter.name);
      if (captures && !matches.has(parameter)) matches.set(parameter, { parameter, captures, place });
    }
  }
  if (matches.size === 0) {
    if (step.optional) return parameters;
    throw unmatched(step, parameters);
  }
  findings.restructured ||= step.verb !== "rename" && step.verb !== "cast";
  if (step.verb === "merge") return mergeCopies(step, parameters, matches, findings);

  const made = new Map<Parameter, Parameter[]>();
  if (joins(step)) {
    for (const [name, group] of byTarget(step, matches.values())) {
      made.set(group[0].parameter, [about(group[0].parameter, () => joined(step, name, group, findings))]);
    }
  } else {
    for (const { parameter, captures } of matches.values()) {
      made.set(
        parameter,
        about(parameter, () => rewritten(step, parameter, captures, findings)),
      );
    }
  }
  const result = parameters.flatMap((it) => made.get(it) ?? (matches.has(it) ? [] : [it]));
  const names = new Set<string>();
  for (const { name } of result) {
    if (names.has(name)) throw new RestitchError("invalid", "two tensors would have this name", { tensor: name });
    names.add(name);
  }
  return result;
}

interface Match {
  readonly parameter: Parameter;
  readonly captures: Captures;
  /** Which of the step's patterns matched. */
  readonly place: number;
}

function about<T>({ name }: Parameter, action: () => T): T {
  try {
    return action();
  } catch (error) {
    throw withDetails(error, { tensor: name });
  }
}

function unmatched({ from: [template] }: Step, parameters: readonly Parameter[]): RestitchError {
  const contained = parameters.find(({ facets }) =>
    [...facets.values()].some(
      ({ home }) => home?.entry.name !== home?.parameter && home && template.match(home.entry.name),
    ),
  );
  const hint = contained
    ? `Rules name a weight as its model does, without the containers around it: ${JSON.stringify(contained.name)}`
    : `A pattern must match a whole name, such as ${JSON.stringify(parameters[0]?.name ?? "")}; or add optional: true`;
  return new RestitchError("not-found", `no tensor matches ${JSON.stringify(template.text)}`, { hint });
}

/** Under their present names, because a part that was split off is not its whole source. */
function entriesIn({ name, facets }: Parameter): Entry[] {
  return [...facets.values()].flatMap(({ home, value }) => (home ? [entryFor(name, value, home)] : []));
}

/** The tensor of a facet that is reshaped with its weight. */
function tensorIn({ kind, value, home }: Facet): Tensor | undefined {
  if (kind !== "opaque") return kind === "label" ? undefined : (value as Tensor);
  const reason = `its state ${JSON.stringify(home?.entry.name)} has another shape, so it cannot follow`;
  throw new RestitchError("unsupported", reason, { hint: WEIGHTS_ONLY });
}

function rewritten(step: Step, parameter: Parameter, captures: Captures, findings: Findings): Parameter[] {
  const { verb, to, index } = step;
  const facets = [...parameter.facets];
  if (verb === "drop") {
    findings.dropped.push(...entriesIn(parameter));
    return [];
  }
  if (verb === "split" || verb === "unstack") {
    const tensors = facets.map(([, facet]) => tensorIn(facet));
    const first = tensors.find((tensor) => tensor !== undefined);
    if (!first) throw new RestitchError("invalid", "only its optimizer settings are left", { hint: WEIGHTS_ONLY });
    const count = countParts(step, first);
    const parts = tensors.map((tensor) => tensor && cut(step, tensor, count));
    return Array.from({ length: count }, (_, part) => ({
      name: index ? to[0].fill(new Map(captures).set(index, String(part))) : to[part].fill(captures),
      facets: new Map(facets.map(([key, facet], at) => [key, { ...facet, value: parts[at]?.[part] ?? facet.value }])),
    }));
  }
  const name = to[0].fill(captures);
  if (verb === "rename") return [{ ...parameter, name }];
  if (verb === "copy") return [parameter, { ...parameter, name }];
  const changed = facets.map(([key, facet]): [string, Facet] => {
    const tensor = verb === "cast" && facet.kind !== "weight" ? undefined : tensorIn(facet);
    return [key, tensor ? { ...facet, value: change(step, tensor) } : facet];
  });
  return [{ name, facets: new Map(changed) }];
}

function byTarget({ to }: Step, matches: Iterable<Match>): Map<string, Match[]> {
  const groups = new Map<string, Match[]>();
  for (const match of matches) {
    const name = to[0].fill(match.captures);
    if (!groups.get(name)?.push(match)) groups.set(name, [match]);
  }
  return groups;
}

function joined(step: Step, name: string, group: readonly Match[], findings: Findings): Parameter {
  const { from, index } = step;
  const count = index ? (step.count ?? step.sizes?.length ?? group.length) : from.length;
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

  const facets = new Map<string, Facet>();
  for (const key of new Set(parts.flatMap((part) => [...part.facets.keys()]))) {
    const alike = parts.map((part) => {
      const facet = part.facets.get(key);
      if (facet) return facet;
      const reason = `it lacks ${key}, which the other parts of ${name} have`;
      throw new RestitchError("invalid", reason, { tensor: part.name, hint: WEIGHTS_ONLY });
    });
    const tensors = alike.map(tensorIn).filter((tensor) => tensor !== undefined);
    if (tensors.length === 0) for (const facet of alike.slice(1)) requireEqual(key, alike[0], facet, findings);
    facets.set(key, tensors.length > 0 ? { ...alike[0], value: join(step, tensors) } : alike[0]);
  }
  return { name, facets };
}

/** A copy with no original beside it takes the original's name. */
function mergeCopies(
  { to }: Step,
  parameters: readonly Parameter[],
  copies: ReadonlyMap<Parameter, Match>,
  findings: Findings,
): Parameter[] {
  const kept = new Map(parameters.filter((it) => !copies.has(it)).map((it) => [it.name, it]));
  for (const { parameter, captures } of copies.values()) {
    const name = to[0].fill(captures);
    const facets = new Map(kept.get(name)?.facets);
    for (const [key, facet] of parameter.facets) {
      const original = facets.get(key);
      if (original) about(parameter, () => requireEqual(key, original, facet, findings));
      if (original && facet.home) findings.merged.push(facet.home.entry);
      facets.set(key, original ?? facet);
    }
    kept.set(name, { name, facets });
  }
  return [...kept.values()];
}

function requireEqual(key: string, kept: Facet, removed: Facet, findings: Findings): void {
  const [a, b] = [kept.value, removed.value];
  if (a instanceof Tensor && b instanceof Tensor) {
    const [first, second] = [kept, removed].map(({ home }) => home?.entry.name ?? key);
    findings.duplicates.push({ kept: { name: first, tensor: a }, removed: { name: second, tensor: b } });
  } else if (a !== b && repr(a) !== repr(b)) {
    const reason = `it is joined with a tensor that differs in ${key} (${repr(a)} and ${repr(b)})`;
    throw new RestitchError("invalid", reason, { hint: WEIGHTS_ONLY });
  }
}
