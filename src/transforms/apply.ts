// Every change between reading a checkpoint and writing or loading it, in order. The larger ones load only when run.

import { errorsAbout } from "../errors.ts";
import type { Requirements } from "../formats/format.ts";
import { locateSource } from "../formats/locate-source.ts";
import { openSnapshot } from "../formats/open.ts";
import type { FormatOptions, WriteContext } from "../formats/writer.ts";
import { CONFIG_FILE } from "../models/model-files.ts";
import type { RuleOptions } from "../rules/rule.ts";
import { assertChecksPass, checksOf } from "../state/checks.ts";
import type { Entry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import { isWeight, reasonNotWeight } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { FloatDType } from "../tensor/dtype.ts";
import { castWeights, withMasters } from "./cast-weights.ts";
import { withGivenConfig, withGivenTokenizer, withoutModelCard, withoutTokenizer } from "./given-files.ts";
import { assertNothingLost } from "./lost.ts";
import { checkOrientation } from "./orientation.ts";
import { withPortableConfig } from "./portable-config.ts";
import { assertAllRanks } from "./rank-count.ts";
import { chooseRenaming } from "./rename.ts";
import { type Selection, select, stripPrefix, withTrainedMarked } from "./select.ts";

/** Options that change what a checkpoint holds. */
export interface TransformOptions extends Selection, RuleOptions, FormatOptions {
  /** A folder whose tokenizer replaces the source's, or `false` to leave the tokenizer behind. */
  tokenizer?: string | boolean;
  /** How many ranks saved the source, which `HuggingFaceStorageWriter` does not record. Another count is an error. */
  sourceRanks?: number;
  /** Remove this from the names that begin with it. */
  stripPrefix?: string;
  /** Round floating weights to this dtype, as torch does. Optimizer state is never cast. */
  dtype?: FloatDType;
  /**
   * Fold a LoRA adapter into the weights: the one at this path, or with `true` the one inside the source. The output
   * then holds weights only.
   */
  mergeLora?: boolean | string;
  /** Multiply float8 or MXFP4 weights by their scales, and store them as `dtype`, or else as the config's. */
  dequantize?: boolean;
  /** A base model that supplies the weights which the source lacks, and its config if the source has none. */
  fillFrom?: string;
  /** Whether to check the source's stored checksums. The default is true. */
  check?: boolean;
}

export interface TransformContext extends WriteContext {
  readonly options: TransformOptions;
  /** Sees the selected entries before they are renamed, so that damage is reported ahead of a misfit. */
  readonly checkSelected?: (entries: readonly Entry[]) => Promise<void>;
  /** Opens a checkpoint that an option names. Only the caller can choose among a run's steps. */
  readonly openOther?: typeof openSnapshot;
}

const PEFT_MARK = /(^|\.)(lora_\w+|base_layer|base_model\.model|modules_to_save)(\.|$)/;

/** `source` as `target` needs it, and as the options ask. It moves no tensor data. */
export async function applyTransforms(
  source: Snapshot,
  target: Requirements,
  context: TransformContext,
): Promise<Snapshot> {
  const { options, report } = context;
  const { config, tokenizer, fillFrom } = options;
  const hasRules = options.rules !== undefined || options.reverse === true;
  const needed = (it: Snapshot): Snapshot => withoutUnwantedState(it, target.weightsOnly?.(options), report);

  for (const loss of source.losses ?? []) report.refuseUnlessAllowed("misfit", loss, { file: source.origin });
  let snapshot = select(target.needsTrained ? withTrainedMarked(source) : source, options, report, target.needs);
  await context.checkSelected?.(snapshot.entries);
  if (config !== undefined) snapshot = await withGivenConfig(snapshot, config, tokenizer, report);
  const base =
    fillFrom === undefined
      ? undefined
      : await (await import("./fill.ts")).asBase(await openWeights(fillFrom, context), options);
  if (base?.sideFiles.has(CONFIG_FILE) && !snapshot.sideFiles.has(CONFIG_FILE))
    snapshot = await withGivenConfig(snapshot, base.origin, tokenizer, report);
  await assertAllRanks(source, snapshot, options.sourceRanks);
  const configured = snapshot;
  if (options.dequantize) {
    snapshot = await (await import("./dequantize.ts")).dequantize(snapshot, source.entries, options.dtype, report);
  }
  if (options.mergeLora) {
    const adapter = options.mergeLora === true ? undefined : await openWeights(options.mergeLora, context);
    const { mergeLora } = await import("./merge-lora.ts");
    snapshot = withoutModelCard(await mergeLora(snapshot, adapter, options.dtype, context), report);
  }
  if (typeof tokenizer === "string") snapshot = await withGivenTokenizer(snapshot, tokenizer);
  if (tokenizer === false) snapshot = withoutTokenizer(snapshot, report);
  if (options.dtype !== undefined) {
    if (target.hasMasters) snapshot = withMasters(snapshot);
    snapshot = await castWeights(snapshot, options.dtype, source.entries, report);
  }
  if (options.stripPrefix) snapshot = stripPrefix(snapshot, options.stripPrefix);
  if (hasRules) snapshot = await (await import("./rewrite.ts")).applyRules(needed(snapshot), options, context);
  else checkOrientation(snapshot, target, report);
  if (target.naming && snapshot.entries.some(({ name }) => PEFT_MARK.test(name))) {
    snapshot = await (await import("./merge-lora.ts")).withoutAdapter(snapshot, report);
  }
  const renaming = chooseRenaming(snapshot, source, target, options, hasRules);
  if (renaming) {
    const { renameModel } = await import("./rename-model.ts");
    snapshot = await errorsAbout({ file: source.origin }, () => renameModel(needed(snapshot), renaming, context));
  }
  if (target.naming === "hf" && !isCopyOfPublished(source, options))
    snapshot = await withPortableConfig(snapshot, report);
  if (base) snapshot = await (await import("./fill.ts")).fill(snapshot, base, renaming?.to, context);
  if (target.naming === "hf") {
    const isOwnConfig = source.naming === "hf" && config === undefined && !hasRules;
    const { fitConfig } = await import("./fit-config.ts");
    snapshot = await fitConfig(snapshot, { source, isOwnConfig, willQuantize: options.quantize !== undefined, report });
  }
  if (options.quantize !== undefined) {
    snapshot = await (await import("./quantize.ts")).quantize(snapshot, options.quantize, configured, report);
  }
  assertNothingLost(source, snapshot, report);
  return snapshot;
}

/** A checkpoint that an option names, of which the job takes only weights. */
async function openWeights(path: string, { options, openOther = openSnapshot }: TransformContext): Promise<Snapshot> {
  const other = await openOther(await locateSource(path), { check: options.check, weightsOnly: true });
  await assertChecksPass(checksOf(other.checks, other.entries.filter(isWeight)));
  return other;
}

/** A published model that is only cut into other files keeps its config as it is. */
function isCopyOfPublished({ naming, sideFiles }: Snapshot, options: TransformOptions): boolean {
  const isChanged = options.mergeLora || options.config || options.dtype || options.dequantize || options.quantize;
  return naming === "hf" && !sideFiles.has("trainer_state.json") && !isChanged;
}

/** Optimizer state that will not be written must not stand in the way of a rule. */
function withoutUnwantedState(snapshot: Snapshot, weightsOnly: boolean | undefined, report: Report): Snapshot {
  const entries = weightsOnly
    ? report.keep(snapshot.entries, (entry) => entry.role?.kind === "optimizer" && reasonNotWeight(entry))
    : snapshot.entries;
  const hasState = entries.some(({ role }) => role?.kind === "optimizer" && role.parameter !== undefined);
  return { ...snapshot, entries, optimizer: hasState ? snapshot.optimizer : undefined };
}
