import type { Rule } from "../rules/rule.ts";
import type { JsonObject } from "../storage/json.ts";
import type { Architecture } from "./architecture.ts";
import type { Fields } from "./fields.ts";
import type { TorchtitanRelease } from "./naming.ts";

/** It affects training alone, so it is no part of an `Architecture`. */
export interface Dropout {
  readonly attention: number;
  readonly hidden: number;
}

/** One `model_type` of transformers. Its rules start from the names in a published folder, and also run in reverse. */
export interface Family {
  readonly modelType: string;
  readonly className: string;
  /** The module that published configs name in `auto_map`, where transformers has since taken in that code. */
  readonly publishedCode?: string;
  /** What transformers assumes for fields that a config leaves out. */
  readonly defaults: JsonObject;
  readonly embedding: string;
  /** Brings older checkpoints to today's published names. These need not match, and never run in reverse. */
  readonly normalize: readonly Rule[];
  /** The endings of stacked weights that some files have with their last two axes swapped. */
  eitherWayRound?(model: Architecture): string[];
  readConfig(config: Fields): Architecture;
  /** As near as this family can come; reading it back shows whether that is exact. Mark floats with `float`. */
  writeConfig(model: Architecture): JsonObject;
  /** The default is `attention_dropout`, and no dropout on the hidden states. */
  readDropout?(config: Fields): Dropout;
  /** False where a config of this family should not be made for the model, as when transformers would not load it. */
  suits?(model: Architecture): boolean;
  /** A slight way in which Megatron and transformers cannot be made to compute this model alike. */
  inexact?(model: Architecture): string | false;
  /** For a model that needs modules of Megatron-Bridge: which they are, and the traits that no `args` can give. */
  readonly bridgeOnly?: { readonly modules: string; readonly traits: RegExp };
  /** Weights that the published files repeat under other names. A source need not have the copies. */
  copies?(model: Architecture): { readonly copy: string; readonly to: string }[];
  readonly rules: {
    megatron(model: Architecture): Rule[];
    /** Where the model in memory differs from its files. */
    transformers?(model: Architecture): Rule[];
    torchtitan?(model: Architecture, release: TorchtitanRelease): Rule[];
  };
}

export const HEAD = "lm_head.weight";

export function renames(pairs: Record<string, string>): Rule[] {
  return Object.entries(pairs).map(([rename, to]) => ({ rename, to }));
}

/** Renames the weight of each module under `from` to that of its counterpart under `to`. */
export function moduleRenames(from: string, to: string, modules: Record<string, string>): Rule[] {
  return Object.entries(modules).map(([old, name]) => ({
    rename: `${from}.${old}.weight`,
    to: `${to}.${name}.weight`,
  }));
}
