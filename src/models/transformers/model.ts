// Finds the class of transformers that a config and a set of weights mean.
import type { JsonObject } from "../../storage/json.ts";
import { type Fault, faultsOf } from "./faults.ts";
import { place } from "./names.ts";
import { modelOfClass, type TransformersModel } from "./structure.ts";
import { loadTable, own } from "./table.ts";

/** Code that comes with a model may give its weights any names. */
export function hasOwnCode(config: JsonObject): boolean {
  return Object.keys(config.auto_map ?? {}).some((key) => key.startsWith("AutoModel"));
}

/** What is wrong with these names, in either naming. */
export function faultsOfNames(model: TransformersModel, names: readonly string[]): Fault[] {
  const { places } = place(model, names);
  return faultsOf(model, new Map(names.flatMap((name) => places.get(name)?.held ?? name).map((it) => [it, undefined])));
}

/** Every class of the model's type. */
export function classesLike({ table, config }: Pick<TransformersModel, "table" | "config">): TransformersModel[] {
  return Object.keys(table.types[String(config.model_type)].classes).map((name) => modelOfClass(table, config, name));
}

/**
 * The class that the config names, or else the one of its type that `names` fit best. Nothing if the type is unknown,
 * if the model has code of its own, or if it names an unknown class that is like no known one.
 */
export async function findModel(
  config: JsonObject | undefined,
  names: readonly string[],
): Promise<TransformersModel | undefined> {
  if (config?.model_type === undefined || hasOwnCode(config)) return undefined;
  const table = await loadTable();
  const type = own(table.types, config.model_type);
  if (!type) return undefined;
  // FSDP2 renames the class that it wraps.
  const [stated] = [config.architectures ?? []].flat().map((name) => String(name).replace(/^FSDP/, ""));
  if (own(type.classes, stated)) return modelOfClass(table, config, stated);
  const ranked = classesLike({ table, config }).map((model) => {
    const { places } = place(model, names);
    const isMoved = [...places].some(([name, { renamed }]) => name !== renamed);
    return { model, faults: faultsOfNames(model, names), isMoved };
  });
  const [best] = ranked.sort((a, b) => a.faults.length - b.faults.length || Number(a.isMoved) - Number(b.isMoved));
  return stated === undefined || best.faults.length === 0 ? best.model : undefined;
}
