// The modules and tensors that one class of transformers has under one config.
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import { type Member, own, type Size, type Table, type TableModule } from "./table.ts";

/** A module, and the part of the config that it is built from. */
export interface Built {
  readonly module: TableModule;
  readonly config: JsonObject;
}

/** The model, or a model inside it such as a vision tower. */
export interface Submodel extends Built {
  /** What the names of its weights begin with. */
  readonly path: string;
}

export interface TransformersModel extends Built {
  readonly table: Table;
  readonly className: string;
  /** Outer ones first. */
  readonly submodels: readonly Submodel[];
}

/** How sure it is that a model has a tensor of some name. */
export const ABSENT = 0;
export const POSSIBLE = 1;
export const KNOWN = 2;

export function modelOfClass(table: Table, config: JsonObject, className: string): TransformersModel {
  const module = table.modules[table.types[String(config.model_type)].classes[className]];
  const submodels: Submodel[] = [];
  const visit = (built: Built, path: string): void => {
    if (built.module.type !== undefined || path === "") submodels.push({ ...built, path });
    for (const [name, member] of Object.entries(built.module.members)) {
      const [first] = name === "#" ? [] : kindsOf(table, member, built.config);
      if (first) visit(first, `${path}${name}.`);
    }
  };
  visit({ module, config }, "");
  return { table, className, module, config, submodels };
}

export function fieldOf(config: JsonObject, spellings: string): unknown {
  const values = spellings
    .split("|")
    .map((path) => path.split(".").reduce<unknown>((at, key) => (isJsonObject(at) ? at[key] : undefined), config))
    .filter((value) => value !== undefined && value !== null);
  return values.every((value) => value === values[0]) ? values[0] : undefined;
}

/** Nothing, where the config leaves a field to its default or sets it layer by layer. */
export function sizeIn(config: JsonObject, size: Size | undefined): number | undefined {
  if (size === undefined || size === null || config.per_layer_config) return undefined;
  if (typeof size === "number") return size;
  if (typeof size === "string") {
    const value = fieldOf(config, size);
    return typeof value === "number" && value > 0 ? value : undefined;
  }
  const [a, b] = [sizeIn(config, size[1]), sizeIn(config, size[2])];
  if (size[0] === "or") return a ?? b;
  if (a === undefined || b === undefined) return undefined;
  return { "*": a * b, "+": a + b, "-": a - b, "//": Math.floor(a / b) }[size[0]];
}

/** What a member may be. None if it is a tensor, or if nothing is known of it. */
export function kindsOf(table: Table, member: Member, outer: JsonObject): Built[] {
  const inner = member.config === undefined ? outer : fieldOf(outer, member.config);
  const config = isJsonObject(inner) ? inner : {};
  const kinds = (member.kinds ?? []).map((key) => ({ module: table.modules[key], config }));
  // Qwen's published configs give the vision tower the whole model's type, which transformers corrects.
  const stated = config !== outer && config.model_type === outer.model_type ? undefined : config.model_type;
  if (member.auto === undefined || (stated ?? kinds[0].module.type) === kinds[0].module.type) return kinds;
  const type = own(table.types, config.model_type);
  const chosen = own(type?.classes, type?.auto[member.auto]);
  return chosen === undefined ? [] : [{ module: table.modules[chosen], config }];
}

export function memberOf({ module, config }: Built, key: string): Member | undefined {
  const member = own(module.members, key) ?? (/^\d+$/.test(key) ? module.members["#"] : undefined);
  return member?.when !== undefined && fieldOf(config, member.when) === false ? undefined : member;
}

export interface Presence {
  readonly certainty: number;
  readonly shape?: readonly (number | undefined)[];
}

/** `name` is one that the model would have in memory. */
export function lookUp(model: TransformersModel, name: string): Presence {
  const keys = name.split(".");
  const search = (built: Built, depth: number): Presence => {
    const member = memberOf(built, keys[depth]);
    if (!member) return { certainty: built.module.open ? POSSIBLE : ABSENT };
    if (depth === keys.length - 1) {
      if (member.kinds) return { certainty: member.open ? POSSIBLE : ABSENT };
      return { certainty: KNOWN, shape: member.shape?.map((size) => sizeIn(built.config, size)) };
    }
    const kinds = kindsOf(model.table, member, built.config);
    let best: Presence = { certainty: member.open || (kinds.length === 0 && !member.shape) ? POSSIBLE : ABSENT };
    for (const kind of kinds) {
      const found = search(kind, depth + 1);
      if (found.certainty > best.certainty) best = found;
    }
    return best;
  };
  return search(model, 0);
}

export function fitsShape(wanted: readonly (number | undefined)[], shape: readonly number[]): boolean {
  return wanted.length === shape.length && wanted.every((length, axis) => (length ?? shape[axis]) === shape[axis]);
}

/** Tells the names that match one of a kind of the model's regular expressions. */
export function patternTest(
  { submodels }: TransformersModel,
  ...kinds: ("float32" | "notFloat16" | "mayLack" | "ignores" | "tiedPatterns")[]
): (name: string) => boolean {
  const patterns = submodels.flatMap(({ module }) => kinds.flatMap((kind) => module[kind] ?? []));
  const expressions = [...new Set(patterns)].map((pattern) => new RegExp(pattern.replace(/^\*/, "")));
  return (name) => expressions.some((expression) => expression.test(name));
}
