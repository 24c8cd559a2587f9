import type { JsonObject } from "../../storage/json.ts";
import { textConfigOf } from "../model-files.ts";
import { ABSENT, lookUp, type Submodel, type TransformersModel } from "./structure.ts";
import { own, type Table } from "./table.ts";

/** One weight of the model in memory, under several names. */
export interface TiedNames {
  /** The first is the one that `save_pretrained` keeps. */
  readonly names: readonly string[];
  /** `stated` by the config; `unless different`, as T5 has it; or `unclear`, where versions of transformers disagree. */
  readonly tying: "stated" | "unless different" | "unclear";
}

function tyingOf(table: Table, { module, config }: Submodel): TiedNames["tying"] | undefined {
  const isTied = (it: JsonObject, type: unknown): boolean =>
    Boolean(it.tie_word_embeddings ?? own(table.types, type)?.tiedByDefault);
  const [type, text] = [own(table.types, module.type), textConfigOf(config)];
  const isTextTied = text !== config && isTied(text, text.model_type);
  if (type?.tiedRegardless) return "unless different";
  if (isTied(config, module.type) || (isTextTied && type?.tiedByText)) {
    return config.tie_word_embeddings === undefined && text.tie_word_embeddings === false ? "unclear" : "stated";
  }
  return isTextTied && config.tie_word_embeddings === undefined ? "unclear" : undefined;
}

/** Whether it has ties that the table cannot list, as where layers share a block. */
export function tiesByPattern({ table, submodels }: TransformersModel): boolean {
  return submodels.some((it) => it.module.tiedPatterns && tyingOf(table, it));
}

/** The ties that any of the weights `held` is part of. */
export function tiesAmong(model: TransformersModel, held: readonly string[]): TiedNames[] {
  let ties: TiedNames[] = [];
  for (const submodel of model.submodels) {
    const tying = tyingOf(model.table, submodel);
    if (!tying) continue;
    for (const pair of Object.entries(submodel.module.ties ?? {})) {
      const [alias, owner] = pair.map((name) => submodel.path + name);
      // A tie of modules ties each weight in them.
      const inside = (outer: string): string[] =>
        held.filter((name) => name.startsWith(`${outer}.`)).map((name) => name.slice(outer.length));
      const endings = new Set([...inside(owner), ...inside(alias)]);
      for (const ending of endings.size > 0 ? endings : [""]) {
        const names = [owner + ending, alias + ending].filter((name) => lookUp(model, name).certainty !== ABSENT);
        const joined = ties.filter((tie) => names.some((name) => tie.names.includes(name)));
        const all = [...new Set([...joined.flatMap((tie) => tie.names), ...names])];
        const aliases = [alias + ending, ...joined.flatMap((tie) => tie.names.slice(1))];
        all.sort((a, b) => Number(aliases.includes(a)) - Number(aliases.includes(b)));
        ties = [...ties.filter((tie) => !joined.includes(tie)), { names: all, tying }];
      }
    }
  }
  return ties.filter(({ names }) => names.length > 1 && names.some((name) => held.includes(name)));
}
