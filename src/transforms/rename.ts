// Decides whether a model needs other names. Translating them is in rename-model.ts, which few jobs load.
import { RestitchError } from "../errors.ts";
import type { Requirements } from "../formats/format.ts";
import { Args } from "../formats/megatron/args.ts";
import type { FormatOptions } from "../formats/writer.ts";
import { NAMINGS, type Naming, namingOf, torchtitanRelease } from "../models/naming.ts";
import { withoutWrappers } from "../models/weights.ts";
import type { Entry } from "../state/entry.ts";
import { globMatcher } from "../state/patterns.ts";
import { isWeight, parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Selection } from "./select.ts";

export interface Renaming {
  readonly from: Naming;
  readonly to: Naming;
  /** Whether the user asked for `to` by name. */
  readonly isNamed: boolean;
  /** The source's `args`, if they describe its model. A selection of weights leaves them out. */
  readonly args?: Entry;
  /** Whether to arrange Megatron's state as torch's `get_state_dict` does. */
  readonly forTorch: boolean;
}

/** `source` is the checkpoint as it was read. After the user's rules, its format no longer says what the names are. */
export function chooseRenaming(
  snapshot: Snapshot,
  source: Snapshot,
  target: Requirements,
  options: FormatOptions & Selection,
  hasRules: boolean,
): Renaming | undefined {
  const names = snapshot.entries.filter(isWeight).map((entry) => withoutWrappers(parameterOf(entry)));
  const from = (hasRules ? undefined : boundNaming(source, names)) ?? namingOf(names);
  const to = wantedNaming(from, source, target, options);
  const args = source.entries.find(
    ({ name }) => name === "args" && !options.exclude?.some((it) => globMatcher(it)(name)),
  );
  const field = (name: string): unknown => args && new Args(args.value).get(name);
  // The reader makes up a few args for a step that has none, verl's give only the layout, and Bridge may run code of its own.
  const describesModel =
    (field("max_position_embeddings") ?? field("position_embedding_type")) && !field("bridge_code");
  const hasOwnArgs = args !== undefined && !field("nemo_config") && (describesModel || options.config === undefined);
  const isDone = from === to && (torchtitanRelease(from) || (from === "megatron" && hasOwnArgs));
  if (to === undefined || isDone) return undefined;
  return {
    from,
    to,
    args: describesModel || field("nemo_config") ? args : undefined,
    isNamed: options.names !== undefined,
    forTorch: target.torchStateDict === true,
  };
}

/** What the source's format settles. A published model with code of its own may use any names. */
function boundNaming({ naming, sideFiles }: Snapshot, names: readonly string[]): Naming | undefined {
  return naming !== "hf" || (sideFiles.has("config.json") && namingOf(names) !== "transformers") ? naming : undefined;
}

function wantedNaming(
  from: Naming,
  source: Snapshot,
  target: Requirements,
  { names, config, release }: FormatOptions,
): Naming | undefined {
  if (names !== undefined && !NAMINGS.includes(names)) {
    throw new RestitchError("invalid", `${names} is not a naming`, { hint: `Choose from ${NAMINGS.join(", ")}` });
  }
  if (names === "torchtitan") return torchtitanRelease(from) ? from : "torchtitan-0.2";
  const stated = names ?? target.naming;
  if (stated) return stated;
  // The other targets keep names, except that a release or a config says that transformers will train from the output.
  const isAsked =
    from === "megatron" ? release || config : torchtitanRelease(from) ? config : release && source.naming === "hf";
  return isAsked ? "transformers" : undefined;
}
