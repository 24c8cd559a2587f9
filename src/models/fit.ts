// Signs that weights are not those of the config beside them. transformers loads what fits, and makes up the rest.
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { JsonObject } from "../storage/json.ts";
import { type Weights, withoutWrappers } from "./weights.ts";

const LAYER = /^(?:model\.layers|transformer\.h)\.(\d+)\./;

export function warnOfMisfit(weights: Weights, config: JsonObject | undefined, report: Report): void {
  if (!config) return;
  const prefix = strayPrefix(weights, ["model.", "lm_head.", `${config.model_type}.`]);
  if (prefix) {
    report.warn(
      `every name begins with "${prefix}", where transformers will not look: pass ${option("stripPrefix", prefix)}`,
    );
  }
  const wanted = config.num_hidden_layers ?? config.n_layer;
  const layers = new Set([...weights.keys()].flatMap((name) => LAYER.exec(name)?.[1] ?? []));
  if (typeof wanted === "number" && layers.size > 0 && layers.size !== wanted) {
    const outcome = layers.size < wanted ? "make up the missing ones" : "ignore the extra ones";
    report.warn(`the config has ${wanted} layers and the weights ${layers.size}, so transformers will ${outcome}`);
  }
}

/** What a trainer that holds the model as an attribute put before its `roots`, as the source spells it. */
function strayPrefix(weights: Weights, roots: readonly string[]): string | undefined {
  const names = [...weights.keys()];
  let prefix = "";
  for (const key of names[0].split(".").slice(0, -1)) {
    prefix += `${key}.`;
    if (!names.every((name) => name.startsWith(prefix))) return undefined;
    if (!names.some((name) => roots.some((root) => name.startsWith(prefix + root)))) continue;
    const keys = (weights.get(names[0])?.name ?? "").split(".");
    const own = keys.findIndex((_, at) => withoutWrappers(keys.slice(at).join(".")) === names[0].slice(prefix.length));
    return `${keys.slice(0, own).join(".")}.`;
  }
  return undefined;
}
