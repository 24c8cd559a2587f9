// Signs that weights are not those of the config beside them. transformers loads what fits, and makes up the rest.

import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { JsonObject } from "../storage/json.ts";
import { textConfigOf } from "./model-files.ts";
import { lacksHead } from "./ties.ts";
import { type Weights, withoutWrappers } from "./weights.ts";

const LAYER = /^(?:(?:model\.)?(?:language_model\.)?(?:model\.)?layers|(?:transformer\.)?h)\.(\d+)\./;

/** `unsaved` names the weights for which the source has no values. */
export function checkFit(
  weights: Weights,
  config: JsonObject | undefined,
  unsaved: readonly string[],
  report: Report,
): void {
  const refuse = (reason: string, hint: string): void => report.refuseUnlessAllowed("misfit", reason, { hint });
  if (unsaved.length > 0) {
    const reason = `no values were saved for ${unsaved.length} weights, such as ${unsaved[0]}, so transformers would make them up`;
    refuse(reason, "Freeze the parameters that no optimizer holds, and save again");
  }
  if (!config) return;
  // A model's own code may look for any names.
  const prefix = !config.auto_map && strayPrefix(weights, ["model.", "lm_head.", `${config.model_type}.`]);
  if (prefix) {
    const reason = `every name begins with "${prefix}", where transformers would not look`;
    refuse(reason, `Pass ${option("stripPrefix", prefix)}`);
  }
  const otherLayers = layerMisfit(weights, config);
  if (otherLayers) refuse(otherLayers, `Give the model's own config to ${option("config")}`);
  if (lacksHead(weights, config)) {
    const reason = "there is no lm_head.weight and the config does not tie it, so transformers would make one up";
    refuse(reason, 'If the head was tied in training, set "tie_word_embeddings": true in the config');
  }
}

function layerMisfit(weights: Weights, config: JsonObject): string | undefined {
  const text = textConfigOf(config);
  // A config with both `num_layers` and `num_hidden_layers` counts the halves of each layer in the second.
  const wanted = text.num_hidden_layers === undefined ? text.n_layer : (text.num_layers ?? text.num_hidden_layers);
  const layers = new Set([...weights.keys()].flatMap((name) => LAYER.exec(name)?.[1] ?? []).map(Number));
  if (typeof wanted !== "number" || layers.size === 0) return undefined;
  // Layers for multi-token prediction are numbered on from the last, and only servers load them.
  const predicting = Number(text.num_nextn_predict_layers ?? text.num_mtp_layers ?? text.mtp_num_hidden_layers ?? 0);
  const isShort = [...layers].filter((layer) => layer < wanted).length < wanted;
  if (!isShort && Math.max(...layers) < wanted + predicting) return undefined;
  const outcome = isShort ? "make up the missing ones" : "ignore the extra ones";
  return `the config has ${wanted} layers and the weights ${layers.size}, so transformers would ${outcome}`;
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
