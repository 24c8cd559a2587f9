// A snapshot regrouped by parameter, so that whatever is done to a weight is done to its optimizer state too.

import type { PyValue } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { assertDistinctNames, type Entry, isTensorEntry, nameOf, type Path, stepName } from "../state/entry.ts";
import { isWeight, parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { type Shape, sameShape } from "../tensor/box.ts";
import { Tensor } from "../tensor/tensor.ts";

/** One of the things that a checkpoint holds for a parameter. */
export interface ParameterField {
  /**
   * `moment` is any optimizer tensor shaped like the weight. `label` is a step, a setting or a group, which holds for
   * every element. `opaque` is state of another shape, such as factored moments, which can only be renamed.
   */
  readonly kind: "weight" | "moment" | "label" | "opaque";
  readonly value: PyValue;
  /** Its place among the source's entries, or in its group. */
  readonly position: number;
  /** Membership of an optimizer group comes from no entry. */
  readonly source?: SourceEntry;
}

/** The entry that a field came from. */
export interface SourceEntry {
  readonly entry: Entry;
  /** The parameter's name in the source, and where the entry's name spells it, or -1. */
  readonly parameter: string;
  readonly start: number;
}

export interface Parameter {
  readonly name: string;
  /** Fields of the same sort have the same key in every parameter. */
  readonly fields: ReadonlyMap<string, ParameterField>;
}

export interface Regrouped {
  readonly parameters: readonly Parameter[];
  /** An optimizer tensor that belongs to no weight by name, so that reshaping weights would leave it behind. */
  readonly stray?: Entry;
  /** The snapshot, with these in place of its parameters. */
  restore(parameters: readonly Parameter[]): Snapshot;
}

const GROUP = "optimizer group";
const MEMBER_LIST = /(?<=param_groups\.)\d+(?=\.(?:params|param_names)$)/;
const FLAT_SETTING = /(?:^|\.)param_groups\.(.+)\.\w+$/;

/** A parameter that has no optimizer state, and comes from no entry. */
export function bareWeight(name: string, value: Tensor, position = 0): Parameter {
  return { name, fields: new Map([["weight", { kind: "weight", value, position }]]) };
}

export function weightOf({ fields }: Parameter): Tensor | undefined {
  for (const { kind, value } of fields.values()) if (kind === "weight") return value as Tensor;
  return undefined;
}

/** Regroups the weights and their state. With `everyTensor`, each other tensor counts as a parameter of its own. */
export function regroup(snapshot: Snapshot, everyTensor = false): Regrouped {
  const { entries, optimizer, origin } = snapshot;
  const shapes = new Map(
    entries.filter(isTensorEntry).flatMap((it) => (isWeight(it) ? [[parameterOf(it), it.value.shape] as const] : [])),
  );
  const found = new Map<string, Map<string, ParameterField>>();
  const add = (name: string, key: string, field: ParameterField): void => {
    const fields = found.get(name) ?? new Map<string, ParameterField>();
    const [earlier, later] = [fields.get(key), field].map((it) => it?.source?.entry.name);
    if (earlier !== undefined) {
      const reason = `it and ${JSON.stringify(earlier)} cannot be told apart by name`;
      const hint = `Leave one out with ${option("exclude")}`;
      throw new RestitchError("invalid", reason, { file: origin, tensor: later, hint });
    }
    found.set(name, fields.set(key, field));
  };
  const addMembers = (names: readonly string[], key: string, value: PyValue): void => {
    for (const [position, name] of names.entries()) add(name, key, { kind: "label", value, position });
  };
  const others: { entry: Entry; position: number }[] = [];
  let stray: Entry | undefined;

  for (const [position, entry] of entries.entries()) {
    const { name, value, role } = entry;
    const isState = role?.kind === "optimizer";
    const isParameter = value instanceof Tensor && (everyTensor || isWeight(entry));
    const parameter = isState ? ownerOf(entry, shapes) : isParameter ? parameterOf(entry) : undefined;
    const shape = parameter === undefined ? undefined : shapes.get(parameter);
    if (isState && value instanceof Tensor && value.count > 1 && !shape && shapes.size > 0) stray ??= entry;
    if (parameter === undefined) {
      others.push({ entry, position });
      if (isMemberList(entry)) addMembers(value as string[], name.replace(MEMBER_LIST, "*"), name);
      continue;
    }
    // torch puts the kind of state after the parameter's name, and optax before it.
    const after = isState && !endsInParameter(name, parameter, role.state) ? (role.state?.length ?? 0) : 0;
    const start = name.lastIndexOf(parameter, name.length - parameter.length - after);
    const key =
      start < 0 && isState ? `state ${role.state}` : `${name.slice(0, start)}*${name.slice(start + parameter.length)}`;
    const kind = isState ? stateKind(value, role.state, shape) : "weight";
    add(parameter, key, { kind, value, position, source: { entry, parameter, start } });
  }
  for (const [index, group] of optimizer?.groups.entries() ?? []) addMembers(group.parameters, GROUP, index);

  const restore = (parameters: readonly Parameter[]): Snapshot => {
    const members = (key: string, value: PyValue): string[] => {
      const positionOf = ({ fields }: Parameter): number => fields.get(key)?.position as number;
      const own = parameters.filter(({ fields }) => fields.get(key)?.value === value);
      return own.sort((a, b) => positionOf(a) - positionOf(b)).map(({ name }) => name);
    };
    const listed = (entry: Entry): Entry => ({
      ...entry,
      value: members(entry.name.replace(MEMBER_LIST, "*"), entry.name),
    });
    const placed = others.map(({ entry, position }) => ({
      entry: isMemberList(entry) ? listed(entry) : entry,
      position,
    }));
    for (const { name, fields } of parameters) {
      for (const { source, value, position } of fields.values()) {
        if (source) placed.push({ entry: entryFor(name, value, source), position });
      }
    }
    const restored = placed.sort((a, b) => a.position - b.position).map(({ entry }) => entry);
    assertDistinctNames(restored, origin);
    const groups = optimizer?.groups.map((group, index) => ({ ...group, parameters: members(GROUP, index) })) ?? [];
    return { ...snapshot, entries: restored, optimizer: optimizer && { ...optimizer, groups } };
  };
  return { parameters: Array.from(found, ([name, fields]) => ({ name, fields })), stray, restore };
}

function endsInParameter(name: string, parameter: string, state: string | undefined): boolean {
  return state !== "param" && name.endsWith(`.${parameter}`) && !name.endsWith(`.${state}`);
}

function isMemberList({ name, value }: Entry): boolean {
  return MEMBER_LIST.test(name) && Array.isArray(value) && value.every((item) => typeof item === "string");
}

/** The parameter that a piece of optimizer state names. A plain torch optimizer gives only numbers. */
function ownerOf({ name, role }: Entry, weights: ReadonlyMap<string, unknown>): string | undefined {
  const stated = role?.kind === "optimizer" ? role.parameter : undefined;
  const parameter = stated ?? FLAT_SETTING.exec(name)?.[1];
  if (parameter === undefined) return undefined;
  return weights.has(parameter) || (stated !== undefined && !/^\d+$/.test(stated)) ? parameter : undefined;
}

function stateKind(value: PyValue, state: string | undefined, shape: Shape | undefined): ParameterField["kind"] {
  if (!(value instanceof Tensor) || state === "step") return "label";
  if (shape ? sameShape(value.shape, shape) : value.count > 1) return "moment";
  return value.count === 1 ? "label" : "opaque";
}

export function entryFor(name: string, value: PyValue, { entry, parameter, start }: SourceEntry): Entry {
  if (name === parameter) return { ...entry, value };
  const path = start < 0 ? entry.path : respelled(entry.path, start, start + parameter.length, name);
  const { role } = entry;
  const named = role && role.kind !== "other" && role.parameter !== undefined;
  return { ...entry, name: nameOf(path), path, value, role: named ? { ...role, parameter: name } : role };
}

/** `path`, with a range of its name's characters replaced. The steps that the range touches become one. */
function respelled(path: Path, start: number, end: number, text: string): Path {
  let at = 0;
  const starts = path.map((step) => {
    const begins = at;
    at += stepName(step).length + 1;
    return begins;
  });
  const [first, last] = [start, end].map((edge) => starts.findLastIndex((begins) => begins <= edge));
  const touched = nameOf(path.slice(first, last + 1));
  const step = touched.slice(0, start - starts[first]) + text + touched.slice(end - starts[first]);
  return path.toSpliced(first, last - first + 1, step);
}
