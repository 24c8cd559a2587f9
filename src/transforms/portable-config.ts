// transformers 5 saves rotary settings as `rope_parameters`. transformers 4, which many servers pin, ignores that key and
// takes its defaults without a word. Both read the older keys, so a config that has both means the same to either.
import { isDeepStrictEqual } from "node:util";
import { readConfig } from "../models/model-files.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { isJsonObject, type JsonObject } from "../storage/json.ts";
import { withEditedConfig } from "./config-text.ts";

/** `JSON.parse` would turn `10000.0` into an integer, so numbers pass through it as marked strings. */
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|(-?(?:\d[\d.eE+-]*|Infinity)|NaN)/g;
const MARKED_NUMBER = /"\\u0000number:([^"]*)"/g;

/** By `model_type`: the older keys of the base of all layers or of the global ones, and of the sliding ones' base. */
const BASE_KEYS: readonly [RegExp, string, string?][] = [
  [/^gpt_neox/, "rotary_emb_base"],
  [/^modernbert/, "global_rope_theta", "local_rope_theta"],
  [/^gemma3/, "rope_theta", "rope_local_base_freq"],
  [/^olmo3$/, "rope_theta"],
];

export async function withPortableConfig(snapshot: Snapshot, report: Report): Promise<Snapshot> {
  const config = await readConfig(snapshot.sideFiles);
  if (!config) return snapshot;
  if (isScaledUnevenly(config)) {
    const reason = "its global and sliding layers differ in rope scaling, which transformers 4 would silently ignore";
    report.refuseUnlessAllowed("architecture", reason, { file: snapshot.origin, hint: "Serve it with transformers 5" });
  }
  return withEditedConfig(snapshot, withOlderKeys);
}

/** ModernBERT's older keys have one `rope_scaling` for both kinds of layers. */
function isScaledUnevenly({ model_type: type, rope_parameters: stated, rope_scaling: older }: JsonObject): boolean {
  if (!/^modernbert/.test(String(type)) || !isJsonObject(stated) || older) return false;
  const [global, sliding] = [stated.full_attention, stated.sliding_attention].map((it) => ({
    rope_type: "default",
    ...(isJsonObject(it) && it),
    rope_theta: undefined,
  }));
  return !isDeepStrictEqual(global, sliding);
}

/** A config's text, with its settings also spelled as transformers 4 reads it. The text must be valid. */
export function withOlderKeys(text: string): string {
  if (!text.includes('"rope_parameters"')) return text;
  const marked = text.replace(STRING_OR_NUMBER, (token, number) => (number ? `"\\u0000number:${number}"` : token));
  const config = JSON.parse(marked, (_, value) =>
    isJsonObject(value) ? { ...value, ...ropeKeys(value), ...otherKeys(value) } : value,
  );
  const edited = JSON.stringify(config, null, 2);
  return edited === JSON.stringify(JSON.parse(marked), null, 2) ? text : `${edited.replace(MARKED_NUMBER, "$1")}\n`;
}

function otherKeys(config: JsonObject): JsonObject {
  const { model_type: type, text_config: text, layer_types: layers } = config;
  const keys: JsonObject = {};
  // Version 4 asks the language model's config whether the head is tied.
  if (isJsonObject(text) && text.tie_word_embeddings === undefined)
    keys.text_config = { ...text, tie_word_embeddings: config.tie_word_embeddings };
  if (/^qwen3_\w*moe/.test(String(type))) keys.num_experts = config.num_local_experts ?? config.num_experts;
  if (/^modernbert/.test(String(type)) && Array.isArray(layers)) {
    const period = layers.indexOf("full_attention", 1);
    keys.global_attn_every_n_layers = period > 0 ? period : layers.length;
  }
  return keys;
}

function ropeKeys(config: JsonObject): JsonObject {
  const { rope_parameters: stated, model_type: type } = config;
  // Both versions prefer `rope_scaling`. Qwen3.5 came after transformers 4.
  if (!isJsonObject(stated) || config.rope_scaling || /^qwen3_5/.test(String(type))) return {};
  const [known, baseKey = "rope_theta", slidingKey] = BASE_KEYS.find(([pattern]) => pattern.test(String(type))) ?? [];
  const isByLayer = Object.values(stated).some(isJsonObject);
  // The other models whose kinds of layers differ in this came after transformers 4.
  if (isByLayer && !known) return {};
  const [global, sliding] = [isByLayer ? stated.full_attention : stated, stated.sliding_attention];
  const settings: JsonObject = isJsonObject(global) ? global : {};
  const { rope_theta: base, partial_rotary_factor: share, ...scaling } = settings;
  const keys = {
    [baseKey]: base,
    ...(slidingKey && isJsonObject(sliding) && { [slidingKey]: sliding.rope_theta }),
    [baseKey === "rotary_emb_base" ? "rotary_pct" : "partial_rotary_factor"]: share,
    ...(!isScaledUnevenly(config) && olderScaling(scaling, String(type))),
  };
  return Object.fromEntries(Object.entries(keys).filter(([, value]) => value !== undefined));
}

function olderScaling(scaling: JsonObject, modelType: string): JsonObject {
  const { rope_type: newer, type: older, ...settings } = scaling;
  const type = newer ?? older ?? "default";
  if (type === "default" && Object.keys(settings).length === 0) return {};
  if (!/^(phi3|phi4_multimodal)$/.test(modelType)) return { rope_scaling: scaling };
  // These take exactly three keys.
  const { short_factor, long_factor, original_max_position_embeddings } = settings;
  return { rope_scaling: { type, short_factor, long_factor }, original_max_position_embeddings };
}
