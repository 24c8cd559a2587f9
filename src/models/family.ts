import type { Rule } from "../rules/rule.ts";
import type { JsonObject } from "../storage/json.ts";
import type { Architecture } from "./architecture.ts";
import type { Fields } from "./fields.ts";

/** It affects training alone, so it is no part of an `Architecture`. */
export interface Dropout {
  readonly attention: number;
  readonly hidden: number;
}

/** One `model_type` of transformers. Its rules start from the names in a published folder, and also run in reverse. */
export interface Family {
  readonly modelType: string;
  readonly className: string;
  /** What transformers assumes for fields that a config leaves out. */
  readonly defaults: JsonObject;
  readonly embedding: string;
  /** Brings older checkpoints to today's published names. These need not match, and never run in reverse. */
  readonly normalize: readonly Rule[];
  readConfig(config: Fields): Architecture;
  /** As near as this family can come; reading it back shows whether that is exact. Mark floats with `float`. */
  writeConfig(model: Architecture): JsonObject;
  /** The default is `attention_dropout`, and no dropout on the hidden states. */
  readDropout?(config: Fields): Dropout;
  /** False where transformers would not load the config that `writeConfig` gives. */
  suits?(model: Architecture): boolean;
  readonly rules: {
    megatron(model: Architecture): Rule[];
    /** Where the model in memory differs from its files. */
    transformers?(model: Architecture): Rule[];
    torchtitan?(model: Architecture): Rule[];
  };
}

export const HEAD = "lm_head.weight";

export function renames(pairs: Record<string, string>): Rule[] {
  return Object.entries(pairs).map(([rename, to]) => ({ rename, to }));
}
