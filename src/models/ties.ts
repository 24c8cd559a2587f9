// Weights that the model holds under several names. A Hugging Face folder stores one name, and a trainer wants them all.

import { firstDifference } from "../engine/compare.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { TensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { JsonObject } from "../storage/json.ts";
import { statedTie } from "./model-files.ts";
import { findModel } from "./transformers/model.ts";
import { place, publishedName } from "./transformers/names.ts";
import type { TransformersModel } from "./transformers/structure.ts";
import { type TiedNames, tiesAmong, tiesByPattern } from "./transformers/ties.ts";
import type { Weights } from "./weights.ts";

export const EMBEDDING =
  /(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|backbone\.embeddings)\.weight$/;
const HEADS = ["lm_head.weight", "embed_out.weight"];
const EMBEDDING_BY_LAYERS = [
  ["model.layers.", "model.embed_tokens.weight"],
  ["transformer.h.0.ln_1.", "transformer.wte.weight"],
];
const SHARED = /^(model\.)?shared\.weight$/;
/** These tie unless their config says otherwise. For other types silence is not enough to drop or invent a weight. */
const TIED_BY_DEFAULT = /^(gpt2|gpt_neo|gpt_bigcode|gemma\w*|t5|bart|bloom|opt|cohere2?|falcon|mpt|starcoder2)$/;
const HAS_HEAD = /ForCausalLM|LMHead|ForConditionalGeneration/;

interface Tie {
  readonly owner: TensorEntry;
  /** Other names of the owner, the head among them if the model has one. */
  readonly aliases: string[];
  readonly tying?: TiedNames["tying"];
}

function findTies(weights: Weights, config: JsonObject | undefined, model: TransformersModel | undefined): Tie[] {
  if (!model) return [guessTie(weights, config) ?? []].flat();
  const { places, isPublished } = place(model, weights.keys());
  const stored = new Map(Array.from(places, ([name, { held }]) => [held[0], name]));
  return tiesAmong(model, [...stored.keys()]).map(({ names, tying }) => {
    const spelled = names.map((name) => stored.get(name) ?? (isPublished ? publishedName(model, name) : name));
    const owner = spelled.find((name) => weights.has(name)) as string;
    return { owner: weights.get(owner) as TensorEntry, aliases: spelled.filter((name) => name !== owner), tying };
  });
}

function isTied(config: JsonObject): boolean {
  return Boolean(statedTie(config) ?? TIED_BY_DEFAULT.test(String(config.model_type)));
}

/** For a model that is not in the table, by the names that most models use. */
function guessTie(weights: Weights, config: JsonObject | undefined): Tie | undefined {
  if (!config || !isTied(config)) return undefined;
  const names = [...weights.keys()];
  const shared = names.find((name) => SHARED.test(name));
  const owners = shared ? [shared] : names.filter((name) => EMBEDDING.test(name));
  // safetensors' own `save_model` keeps whichever name of a tie sorts first, and that is the head's.
  const lone = owners.length === 0 ? weights.get(HEADS[0]) : undefined;
  const embedding = EMBEDDING_BY_LAYERS.find(([layers]) => names.some((name) => name.startsWith(layers)))?.[1];
  if (lone && embedding) return { owner: lone, aliases: [embedding] };
  if (owners.length !== 1) return undefined;
  const head = HEADS.find((name) => weights.has(name)) ?? HEADS[0];
  const hasHead = weights.has(head) || HAS_HEAD.test(String(config.architectures ?? "ForCausalLM"));
  const stacks = shared ? ["encoder", "decoder"].map((stack) => shared.replace("shared", `${stack}.embed_tokens`)) : [];
  return { owner: weights.get(owners[0]) as TensorEntry, aliases: [...stacks, ...(hasHead ? [head] : [])] };
}

/** Drops the aliases of weights that the config ties, having checked that they are equal. */
export async function dropTies(
  weights: Weights,
  config: JsonObject | undefined,
  report: Report,
  reading: ReadOptions,
): Promise<Weights> {
  const kept = new Map(weights);
  for (const { owner, aliases, tying } of findTies(weights, config, await findModel(config, [...weights.keys()]))) {
    for (const name of tying === "unclear" ? [] : aliases) {
      const alias = weights.get(name);
      if (!alias) continue;
      const slots = [owner, alias].map((entry) => ({ name: entry.name, tensor: entry.value }));
      const difference = await firstDifference(slots[0], slots[1], reading);
      if (difference && tying === "unless different") continue;
      if (difference) {
        const reason = `the config ties it to ${JSON.stringify(owner.name)}, but they differ ${difference}`;
        const hint = 'If they were trained apart, set "tie_word_embeddings": false in the config';
        throw new RestitchError("invalid", reason, { file: reading.origin, tensor: alias.name, hint });
      }
      report.omit(alias, `tied to ${owner.name}, which is stored once`);
      kept.delete(name);
    }
  }
  return kept;
}

/** Adds the aliases that the config ties and the source does not store. */
export function restoreTies(
  weights: Weights,
  config: JsonObject | undefined,
  report: Report,
  model?: TransformersModel,
): Weights {
  const ties = findTies(weights, config, model);
  const restored = new Map(weights);
  for (const { owner, aliases } of ties) for (const name of aliases) if (!weights.has(name)) restored.set(name, owner);
  const isTieUnknown = model
    ? tiesByPattern(model)
    : !ties[0]?.aliases.length && /For\w*LM|LMHead|ForConditionalGeneration/.test(String(config?.architectures));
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
export function tiedNames(weights: Weights, config: JsonObject | undefined, model?: TransformersModel): Set<string> {
  const tie = findTies(weights, config, model).find(({ owner }) => owner.value.shape.length === 2);
  const stored = [...weights.keys()].filter((name) => weights.get(name) === tie?.owner);
  return new Set(tie?.aliases.length ? [...stored, ...tie.aliases] : []);
}
