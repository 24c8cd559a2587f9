// The step of a conversion that gives a model the names, fusions and config that the target wants.

import { float } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { Args } from "../formats/megatron/args.ts";
import type { Architecture } from "../models/architecture.ts";
import { EMBEDDING } from "../models/blocks/decoder.ts";
import { withStoredMtp } from "../models/blocks/mtp.ts";
import { LANGUAGE_MODEL } from "../models/blocks/vision.ts";
import { familyOf, type Model, modelOfConfig, tryRules } from "../models/config.ts";
import { Fields } from "../models/fields.ts";
import { assertExact, assertHasFlags, assertTranslatable, identify } from "../models/identify.ts";
import { checkUnstated, readArgs, unrestoredFlags, vocabularyOf, writeArgs } from "../models/megatron/args.ts";
import { CONFIG_FILE, readConfig } from "../models/model-files.ts";
import { type Naming, torchtitanRelease } from "../models/naming.ts";
import { translate } from "../models/translate.ts";
import { modelWeights } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { type Entry, entryAt } from "../state/entry.ts";
import { toPlain } from "../state/plain.ts";
import type { Report } from "../state/report.ts";
import { resumable } from "../state/resumable.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { memoryBytes } from "../storage/bytes.ts";
import { isJsonObject } from "../storage/json.ts";
import type { Renaming } from "./rename.ts";
import { renameForTransformers, rewriteModel } from "./rename-transformers.ts";
import type { RewriteContext } from "./rewrite.ts";
import { fromTorchtitan, toTorchtitan } from "./torchtitan.ts";

export async function renameModel(snapshot: Snapshot, renaming: Renaming, context: RewriteContext): Promise<Snapshot> {
  const { from, to } = renaming;
  const { sideFiles } = snapshot;
  const config = await readConfig(sideFiles);
  const file = sideFiles.get(CONFIG_FILE)?.name ?? snapshot.origin;

  if (isHuggingFace(from) && isHuggingFace(to)) return renameForTransformers(snapshot, renaming, context);
  if (from === to && renaming.args) {
    describeNemoModel(fieldsOf(renaming.args, snapshot.origin), context.report);
    return snapshot;
  }
  if (from === to && !familyOf(config)) return snapshot;
  const model = config && storedModel(modelOfConfig(config, file), snapshot);
  if (model && [from, to].includes("megatron")) assertTranslatable(model.obstacles, file, "Megatron");
  if (model && from === to) return withArgs(snapshot, model, context);
  if (from === "megatron") return fromMegatron(snapshot, model, renaming, context);
  if (!model) {
    const reason = `it has no ${CONFIG_FILE}, without which ${from} names cannot become ${to} names`;
    const hint = `Pass ${option("config")}. ${tryRules()} if the model is of no known family`;
    throw new RestitchError("invalid", reason, { hint });
  }
  if (to === "megatron") {
    assertExact(model, context.report);
    assertHasFlags(model, context.report);
  }
  const renamed = await translated(snapshot, model, renaming, context);
  return to === "megatron" ? withArgs(renamed, model, context) : renamed;
}

async function translated(
  snapshot: Snapshot,
  model: Model,
  { from, to, forTorch }: Renaming,
  context: RewriteContext,
): Promise<Snapshot> {
  const [saved, wanted] = [from, to].map(torchtitanRelease);
  const source = saved ? await fromTorchtitan(snapshot, model.architecture, saved, context) : snapshot;
  const renamed = await rewriteModel(source, context, (parameters, effects) =>
    translate(parameters, model, from, to, effects),
  );
  if (wanted) return toTorchtitan(renamed, model.architecture, wanted, forTorch, context);
  return from === "megatron" && forTorch
    ? resumable(renamed, renamed.optimizer ?? { groups: [] }, context.report)
    : renamed;
}

function isHuggingFace(naming: Naming): boolean {
  return naming === "hf" || naming === "transformers";
}

/** Without the layers for multi-token prediction that a config counts, if no weight is in one. */
function storedModel(model: Model, snapshot: Snapshot): Model {
  return { ...model, architecture: withStoredMtp(model.architecture, modelWeights(snapshot).keys()) };
}

async function fromMegatron(
  snapshot: Snapshot,
  configured: Model | undefined,
  renaming: Renaming,
  context: RewriteContext,
): Promise<Snapshot> {
  const [{ args }, { report }] = [renaming, context];
  const weights = modelWeights(snapshot);
  const fields = args && fieldsOf(args, snapshot.origin);
  if (weights.has(LANGUAGE_MODEL + EMBEDDING) && !configured && !fields?.has("vision_config")) {
    const reason = `its ${LANGUAGE_MODEL}* is part of a multimodal model, and no args describe the rest`;
    throw new RestitchError("invalid", reason, {
      hint: `Pass ${option("config")}. ${tryRules()} if the model is of no known family`,
    });
  }
  const embedding = (weights.get(EMBEDDING) ?? weights.get(LANGUAGE_MODEL + EMBEDDING))?.value;
  if (!embedding) {
    const reason = "Megatron-Core's GPT model needs it, and it is missing";
    throw new RestitchError("not-found", reason, { tensor: EMBEDDING, hint: tryRules() });
  }
  const model = identify(fields, configured, embedding, report, [...weights.keys()]);
  assertExact(model, report);
  let renamed = await translated(snapshot, model, renaming, context);
  if (model.text !== undefined) {
    const bytes = memoryBytes(new TextEncoder().encode(model.text), CONFIG_FILE);
    renamed = { ...renamed, sideFiles: new Map(renamed.sideFiles).set(CONFIG_FILE, bytes) };
  }
  if (snapshot.optimizer && embedding.shape[0] > model.architecture.vocabulary) {
    report.warn(
      "the vocabulary's padding took part in Megatron's softmax and is now cut off, so the loss will shift a little",
    );
  }
  return renamed;
}

/** Nothing, if the args do not describe a model. */
function fieldsOf({ value, damage }: Entry, origin: string): Fields | undefined {
  if (damage) throw damage;
  const values = toPlain(value, () => null);
  return isJsonObject(values) && "num_layers" in values ? new Fields(values, origin, "args.") : undefined;
}

function warnOfUnrestoredFlags(architecture: Architecture, report: Report): void {
  const flags = unrestoredFlags(architecture);
  if (flags.length > 0 && !architecture.tower) {
    report.warn(`start Megatron with ${flags.join(" ")}, which --use-checkpoint-args does not restore`);
  }
}

/** A NeMo user has a config class, and no Megatron command line to start the model with. */
function describeNemoModel(args: Fields | undefined, report: Report): void {
  if (!args) return;
  checkUnstated(args);
  const unstated = args.obstacles.splice(0);
  if (unstated.length > 0) {
    const reason = `${unstated.join("; ")}: this affects logits, and Megatron has no argument for it`;
    report.refuseUnlessAllowed("architecture", reason, { file: args.file });
  }
  warnOfUnrestoredFlags(readArgs(args, vocabularyOf(args) ?? 0), report);
  const others = args.obstacles.filter((obstacle) => !unstated.includes(obstacle));
  if (others.length > 0)
    report.warn(`give Megatron the flags for these too, which affect logits: ${others.join("; ")}`);
}

/** A run's own args keep what a config does not say, such as the data position and the tokenizer's type. */
function withArgs(snapshot: Snapshot, { architecture, dropout }: Model, { report }: RewriteContext): Snapshot {
  warnOfUnrestoredFlags(architecture, report);
  const own = snapshot.entries.find(({ name, value }) => name === "args" && new Args(value).get("num_layers"));
  const others = snapshot.entries.filter((entry) => entry !== own);
  const entries = report.keep(others, ({ path }) => path[0] === "args" && "replaced by the config's");
  const stored = new Args(own?.value);
  const hasOtherDropout = dropout.attention !== 0.1 || dropout.hidden !== 0.1;
  if (stored.get("hidden_dropout") === undefined && hasOtherDropout && !architecture.tower) {
    const flags = `--attention-dropout ${dropout.attention} --hidden-dropout ${dropout.hidden}`;
    report.warn(`Megatron's dropout defaults to 0.1, so train with --use-checkpoint-args or ${flags}`);
  }
  const args = stored
    .withDefaults({ attention_dropout: float(dropout.attention), hidden_dropout: float(dropout.hidden) })
    // Under the other names the masters became the weights, so the run's precision no longer describes them.
    .with({ ...(own && { params_dtype: null, bf16: false, fp16: false }), ...writeArgs(architecture) });
  return { ...snapshot, entries: [...entries, entryAt(["args"], args.toNamespace(), { kind: "other" })] };
}
