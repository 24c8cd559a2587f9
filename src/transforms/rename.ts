// Decides whether a conversion must rewrite tensors, and only then loads the code that does.

import { lookup } from "../encodings/pickle/values.ts";
import { RestitchError, withDetails } from "../errors.ts";
import { type OutputFormat, TARGETS } from "../formats/registry.ts";
import type { WriteContext } from "../formats/writer.ts";
import { NAMINGS, type Naming, namingOf } from "../models/naming.ts";
import { withoutWrappers } from "../models/weights.ts";
import type { RuleOptions } from "../rules/rule.ts";
import { globMatcher } from "../state/patterns.ts";
import { isWeight, parameterOf, reasonNotWeight } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { warnOfOrientation } from "./orientation.ts";
import type { Selection } from "./select.ts";

type Context = WriteContext & { readonly options: RuleOptions & Selection };

const PEFT_MARK = /(^|\.)(lora_\w+|base_layer|base_model\.model|modules_to_save)(\.|$)/;

/** Runs the user's rules, and then the model family's. `source` is the checkpoint before selection. */
export async function adapt(
  selected: Snapshot,
  source: Snapshot,
  to: OutputFormat,
  context: Context,
): Promise<Snapshot> {
  const { options } = context;
  const hasRules = options.rules !== undefined || options.reverse === true;
  let snapshot = selected;
  if (hasRules)
    snapshot = await (await import("./rewrite.ts")).applyRules(needed(snapshot, to, context), options, context);
  else warnOfOrientation(snapshot, to, context.report);
  if (TARGETS[to].naming && snapshot.entries.some(({ name }) => PEFT_MARK.test(name))) {
    snapshot = await (await import("./merge-lora.ts")).withoutAdapter(snapshot, context.report);
  }

  const names = snapshot.entries.filter(isWeight).map((entry) => withoutWrappers(parameterOf(entry)));
  const from = (hasRules ? undefined : boundNaming(source, names)) ?? namingOf(names);
  const wanted = wantedNaming(from, source, to, context);
  const args = source.entries.find(
    ({ name }) => name === "args" && !options.exclude?.some((it) => globMatcher(it)(name)),
  );
  const hasExperts = from === "transformers" || names.some((name) => /\.experts\.\d/.test(name));
  const hasOwnArgs = args !== undefined && lookup(args.value, "nemo_config") === undefined;
  const isDone =
    from === wanted
      ? !(from === "hf" && hasExperts) && !(from === "megatron" && !hasOwnArgs)
      : from === "hf" && wanted === "transformers" && !hasExperts;
  if (wanted === undefined || isDone) return snapshot;

  const renaming = { from, to: wanted, config: options.config, args, forTorch: to === "dcp" };
  const { renameModel } = await import("./rename-model.ts");
  return renameModel(needed(snapshot, to, context), renaming, context).catch((error) => {
    throw withDetails(error, { file: source.origin });
  });
}

/** What the source's format settles. A published model with code of its own may use any names. */
function boundNaming({ format, sideFiles }: Snapshot, names: readonly string[]): Naming | undefined {
  if (format.startsWith("megatron")) return "megatron";
  return format === "hf" && sideFiles.has("config.json") && namingOf(names) !== "transformers" ? "hf" : undefined;
}

function wantedNaming(from: Naming, source: Snapshot, to: OutputFormat, { options }: Context): Naming | undefined {
  const { names, config, release } = options;
  if (names !== undefined && !NAMINGS.includes(names)) {
    throw new RestitchError("invalid", `${names} is not a naming`, { hint: `Choose from ${NAMINGS.join(", ")}` });
  }
  const stated = names ?? TARGETS[to].naming;
  if (stated) return stated;
  // The other targets keep names, except that a release or a config says that transformers will train from the output.
  const isAsked =
    from === "megatron" ? release || config : from === "torchtitan" ? config : release && source.format === "hf";
  return isAsked ? "transformers" : undefined;
}

/** Without optimizer state that will not be written, so that it cannot stand in the way. */
function needed(snapshot: Snapshot, to: OutputFormat, { options, report }: Context): Snapshot {
  const entries = TARGETS[to].weightsOnly?.(options)
    ? report.keep(snapshot.entries, (entry) => entry.role?.kind === "optimizer" && reasonNotWeight(entry))
    : snapshot.entries;
  const hasState = entries.some(({ role }) => role?.kind === "optimizer" && role.parameter !== undefined);
  return { ...snapshot, entries, optimizer: hasState ? snapshot.optimizer : undefined };
}
