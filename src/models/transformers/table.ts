// What scripts/transformers/generate.py learned from transformers, by building each of its models.
import type { Rule } from "../../rules/rule.ts";

/** A length in terms of a config. A field is a dotted path, or several spellings with `|` between them. */
export type Size = number | string | readonly ["*" | "+" | "-" | "//" | "or", Size, Size] | null;

/** A tensor or a submodule. One with neither `shape` nor `kinds` may be either, and nothing more is known of it. */
export interface Member {
  readonly shape?: readonly Size[];
  /** The modules that it may be, by their keys in the table. The first is the default config's. */
  readonly kinds?: readonly string[];
  /** Whether some config may make it a module of another kind. */
  readonly open?: true;
  /** Whether some config leaves it out. */
  readonly optional?: true;
  /** The config's flag that decides whether it is there. */
  readonly when?: string;
  /** Where its own config lies in its parent's, or `""` if nowhere. Left out, they are the same. */
  readonly config?: string;
  /** The auto class that chooses it by the `model_type` of its config. */
  readonly auto?: string;
}

export interface TableModule {
  /** A list of layers has the one member `#`. */
  readonly members: Readonly<Record<string, Member>>;
  /** How long such a list is. */
  readonly count?: Size;
  /** Sets of optional members, of each of which it has at least one. */
  readonly choices?: readonly (readonly string[])[];
  /** Whether it may have other members too. */
  readonly open?: true;

  /** The `model_type`, if it is a whole model. Only a model has the fields below. */
  readonly type?: string;
  /** The member that holds the model without its head. A checkpoint may leave this out of its names. */
  readonly prefix?: string;
  /** Its key in `conversionKeys`. */
  readonly conversion?: string;
  /** Each weight or module that is another's alias if the config ties embeddings. */
  readonly ties?: Readonly<Record<string, string>>;
  /** Regular expressions for aliases, where they are not a fixed list. */
  readonly tiedPatterns?: readonly string[];
  /** Regular expressions for weights that stay float32 in a 16-bit model, and for those that do in a float16 one. */
  readonly float32?: readonly string[];
  readonly notFloat16?: readonly string[];
  /** Regular expressions for weights that a checkpoint need not have, and for those that it may have in vain. */
  readonly mayLack?: readonly string[];
  readonly ignores?: readonly string[];
}

export interface Steps {
  /** Each has regular expressions and their replacements, of which the first that matches applies. */
  readonly renames: readonly (readonly (readonly [string, string])[])[];
  readonly rules: readonly Rule[];
}

/** Loading renames and then runs rules. Saving does it the other way round. */
export interface WeightConversion {
  readonly load: Steps;
  readonly save: Steps;
  /** What published multimodal models have before the names of this vision tower. */
  readonly towerPrefix?: string;
  /** Stacks of matrices that loading transposes, if they fit only then. */
  readonly eitherWayRound?: readonly string[];
  /** The step that rules cannot express. */
  readonly unsupported?: string;
}

export interface ModelType {
  /** The module of each class, language models first. */
  readonly classes: Readonly<Record<string, string>>;
  /** The class that each auto class chooses. */
  readonly auto: Readonly<Record<string, string>>;
  readonly tiedByDefault?: true;
  /** Whether its config ties embeddings even if it says not to, or whenever its `text_config` does. */
  readonly tiedRegardless?: true;
  readonly tiedByText?: true;
}

export interface Table {
  readonly types: Readonly<Record<string, ModelType>>;
  /** By class or model type. Many share one conversion. */
  readonly conversionKeys: Readonly<Record<string, string>>;
  readonly conversions: Readonly<Record<string, WeightConversion>>;
  readonly modules: Readonly<Record<string, TableModule>>;
}

let table: Promise<Table> | undefined;

export function loadTable(): Promise<Table> {
  table ??= import("./table.generated.ts").then(({ TABLE }) => JSON.parse(TABLE));
  return table;
}

/** Keys come from users' files, and may be such as `constructor`. */
export function own<T>(record: Readonly<Record<string, T>> | undefined, key: unknown): T | undefined {
  return record && typeof key === "string" && Object.hasOwn(record, key) ? record[key] : undefined;
}
