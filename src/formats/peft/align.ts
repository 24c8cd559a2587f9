// peft names tensors as the model was in memory, which depends on the release of transformers. The base has the
// names that it was published or saved with.

import { RestitchError } from "../../errors.ts";
import { isQuantized } from "../../models/quantized.ts";
import { restoreTies } from "../../models/ties.ts";
import { obstacleTo, place, weightsIn } from "../../models/transformers/names.ts";
import type { TransformersModel } from "../../models/transformers/structure.ts";
import type { Weights } from "../../models/weights.ts";
import { Report } from "../../state/report.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Adapter, possibleTargets } from "./adapter.ts";
import { targetParameters } from "./config.ts";

export interface Alignment {
  /** The base, with its weights joined or cut as the adapter's were. */
  readonly stored: Weights;
  /** The same, with tied weights under all their names. */
  readonly base: Weights;
  nameInBase(name: string): string;
  /** Takes such weights back to the naming that the base came in. */
  restore(weights: Weights): Weights;
}

export function align(
  weights: Weights,
  adapter: Adapter,
  config: JsonObject | undefined,
  model: TransformersModel | undefined,
): Alignment {
  const targets = Array.from(adapter.factors.keys(), (key) => possibleTargets(adapter.config, key));
  const wanted = [...targets.flat(), ...adapter.replacements.keys()];
  const as = (naming?: "hf" | "transformers"): Alignment => {
    const stored = model && naming ? weightsIn(naming, model, weights) : weights;
    const base = restoreTies(stored, config, new Report(), model);
    const byPrefix = prefixed(base, targets[0][0], adapter.origin);
    if (!model) return { stored, base, nameInBase: byPrefix, restore: (it) => it };
    const byPlace = new Map(Array.from(place(model, base.keys()).places, ([name, { renamed }]) => [renamed, name]));
    const { places } = place(model, wanted);
    return {
      stored,
      base,
      nameInBase: (name) => byPlace.get(places.get(name)?.renamed ?? name) ?? byPrefix(name),
      restore: (it) =>
        naming ? weightsIn(place(model, weights.keys()).isPublished ? "hf" : "transformers", model, it) : it,
    };
  };
  if (!model || obstacleTo(model) || isQuantized(weights)) return as();

  const hasAll = ({ base, nameInBase }: Alignment): boolean =>
    targets.every((names) => names.some((name) => base.has(nameInBase(name)))) &&
    [...adapter.replacements.keys()].every((name) => base.has(nameInBase(name)) || !/\.\d+\./.test(name));
  // Fused experts may be published under the same name the other way round.
  const first = as(targetParameters(adapter.config).length > 0 ? "transformers" : undefined);
  if (hasAll(first)) return first;
  return [as("transformers"), as("hf")].find(hasAll) ?? first;
}

/** One side may lack a prefix that the other has: published GPT-2 weights have no `transformer.`. */
function prefixed(base: Weights, first: string, file: string): (name: string) => string {
  const guesses = [...base.keys()].flatMap((own) => {
    if (own.endsWith(`.${first}`)) return (name: string): string => own.slice(0, -first.length) + name;
    const prefix = first.endsWith(`.${own}`) ? first.slice(0, -own.length) : undefined;
    return prefix ? (name: string): string => (name.startsWith(prefix) ? name.slice(prefix.length) : name) : [];
  });
  const fitting = base.has(first) ? [] : guesses.filter((rename) => base.has(rename(first)));
  if (fitting.length <= 1) return fitting[0] ?? ((name) => name);
  const candidates = fitting.map((rename) => rename(first)).join(" or ");
  throw new RestitchError("invalid", `it could adapt ${candidates}`, { file, tensor: first });
}
