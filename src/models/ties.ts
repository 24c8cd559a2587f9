// Weights that the model holds under several names. A Hugging Face folder stores one name, and a trainer wants them all.

import { firstDifference } from "../engine/compare.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { TensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { JsonObject } from "../storage/json.ts";
import { textConfigOf } from "./model-files.ts";
import type { Weights } from "./weights.ts";

export const EMBEDDING =
  /(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|backbone\.embeddings)\.weight$/;
const HEADS = ["lm_head.weight", "embed_out.weight"];
/** Where the head is not `lm_head`, by `model_type`. */
const OTHER_HEADS = new Map([
  ["gpt_neox", "embed_out.weight"],
  ["whisper", "proj_out.weight"],
  ["biogpt", "output_projection.weight"],
]);
const EMBEDDING_BY_LAYERS = [
  ["model.layers.", "model.embed_tokens.weight"],
  ["transformer.h.0.ln_1.", "transformer.wte.weight"],
];
const SHARED = /^(model\.)?shared\.weight$/;
/** These tie unless their config says otherwise. For other types silence is not enough to drop or invent a weight. */
const TIED_BY_DEFAULT = /^(gpt2|gpt_neo|gpt_bigcode|gemma\w*|t5|bart|bloom|opt|cohere2?|falcon|mpt|starcoder2)$/;
const UNTIED_BY_DEFAULT = /^(llama|mistral|mixtral|qwen[23](_moe)?|phi3?|olmo[23e]?|deepseek_v[23]|gpt_neox)$/;
const HAS_HEAD = /ForCausalLM|LMHead|ForConditionalGeneration/;

interface Tie {
  readonly owner: TensorEntry;
  /** Other names of the owner, the head among them if the model has one. */
  readonly aliases: string[];
}

function statedTie(config: JsonObject): unknown {
  return config.tie_word_embeddings ?? textConfigOf(config).tie_word_embeddings;
}

function isTied(config: JsonObject): boolean {
  return Boolean(statedTie(config) ?? TIED_BY_DEFAULT.test(String(config.model_type)));
}

function findTie(weights: Weights, config: JsonObject | undefined): Tie | undefined {
  if (!config || !isTied(config)) return undefined;
  const names = [...weights.keys()];
  const shared = names.find((name) => SHARED.test(name));
  const owners = shared ? [shared] : names.filter((name) => EMBEDDING.test(name));
  // safetensors' own `save_model` keeps whichever name of a tie sorts first, and that is the head's.
  const lone = owners.length === 0 ? weights.get(HEADS[0]) : undefined;
  const embedding = EMBEDDING_BY_LAYERS.find(([layers]) => names.some((name) => name.startsWith(layers)))?.[1];
  if (lone && embedding) return { owner: lone, aliases: [embedding] };
  if (owners.length !== 1) return undefined;
  const head = HEADS.find((name) => weights.has(name)) ?? OTHER_HEADS.get(String(config.model_type)) ?? HEADS[0];
  const hasHead = weights.has(head) || HAS_HEAD.test(String(config.architectures ?? "ForCausalLM"));
  const stacks = shared ? ["encoder", "decoder"].map((stack) => shared.replace("shared", `${stack}.embed_tokens`)) : [];
  return { owner: weights.get(owners[0]) as TensorEntry, aliases: [...stacks, ...(hasHead ? [head] : [])] };
}

/** Whether the config's model has a head of its own, and no weight could be that head. */
export function lacksHead(weights: Weights, config: JsonObject): boolean {
  const isUntied =
    statedTie(config) === undefined ? UNTIED_BY_DEFAULT.test(String(config.model_type)) : !isTied(config);
  const couldBeHead = (name: string): boolean =>
    /head|output|_out\b|logit|unembed|predictions/.test(name.replace(/\.\d+\..*/, ""));
  return isUntied && HAS_HEAD.test(String(config.architectures)) && ![...weights.keys()].some(couldBeHead);
}

/** Drops the aliases of weights that the config ties, having checked that they are equal. */
export async function dropTies(
  weights: Weights,
  config: JsonObject | undefined,
  report: Report,
  reading: ReadOptions,
): Promise<Weights> {
  const tie = findTie(weights, config);
  const kept = new Map(weights);
  if (!tie) return kept;
  for (const name of tie.aliases) {
    const alias = weights.get(name);
    if (!alias) continue;
    const slots = [tie.owner, alias].map((entry) => ({ name: entry.name, tensor: entry.value }));
    const difference = await firstDifference(slots[0], slots[1], reading);
    if (difference) {
      const reason = `the config ties it to ${JSON.stringify(tie.owner.name)}, but they differ ${difference}`;
      const hint = 'If they were trained apart, set "tie_word_embeddings": false in the config';
      throw new RestitchError("invalid", reason, { file: reading.origin, tensor: alias.name, hint });
    }
    report.omit(alias, `tied to ${tie.owner.name}, which is stored once`);
    kept.delete(name);
  }
  return kept;
}

/** Adds the aliases that the config ties and the source does not store. */
export function restoreTies(weights: Weights, config: JsonObject | undefined, report: Report): Weights {
  const tie = findTie(weights, config);
  const restored = new Map(weights);
  if (tie) for (const name of tie.aliases) if (!weights.has(name)) restored.set(name, tie.owner);
  const isTieUnknown =
    !tie?.aliases.length && /For\w*LM|LMHead|ForConditionalGeneration/.test(String(config?.architectures));
  if (config && isTied(config) && isTieUnknown) {
    report.warn(
      `the config ties the embeddings, but a ${config.model_type} model's tied names are not known, and were not restored`,
    );
  }
  if (!config && !HEADS.some((name) => weights.has(name)) && [...weights.keys()].some((name) => EMBEDDING.test(name))) {
    report.warn(
      `there is no lm_head.weight, and no config to say whether it is tied: pass ${option("config")} to restore it`,
    );
  }
  return restored;
}

/** Every name of the weight that the config ties, or none. `weights` must have its ties restored. */
export function tiedNames(weights: Weights, config: JsonObject | undefined): Set<string> {
  const tie = findTie(weights, config);
  const stored = [...weights.keys()].filter((name) => weights.get(name) === tie?.owner);
  return new Set(tie?.aliases.length ? [...stored, ...tie.aliases] : []);
}
