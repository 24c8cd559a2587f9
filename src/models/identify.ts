// Which model a Megatron checkpoint holds, from its `args`, a config, or both.
import { RestitchError } from "../errors.ts";
import type { Report } from "../state/report.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { differences } from "./architecture.ts";
import { configFor, type Model, TRY_RULES } from "./config.ts";
import type { Fields } from "./fields.ts";
import { readArgs, vocabularyOf } from "./megatron/args.ts";

/** Megatron pads to 128 rows for each tensor-parallel rank, so more than this is suspect. */
const MOST_PADDING = 128 * 16;
const DISTRUST_ARGS = "If the args are wrong, leave them out with --exclude args and pass --config";

export function assertTranslatable(
  { obstacles }: Pick<Model, "obstacles">,
  file: string,
  to: string,
  hint?: string,
): void {
  if (obstacles.length === 0) return;
  const reason = `${obstacles.join("; ")}: this affects logits, and cannot be translated to ${to}`;
  throw new RestitchError("unsupported", reason, { file, hint });
}

/** `text` is a config that was made for want of one. */
export function identify(
  args: Fields | undefined,
  configured: Model | undefined,
  embedding: Tensor,
  report: Report,
): Model & { text?: string } {
  const [rows] = embedding.shape;
  const stated = args && vocabularyOf(args);
  const vocabulary = configured?.architecture.vocabulary ?? stated ?? rows;
  if (vocabulary > rows || vocabulary < (stated ?? 0)) {
    const found = vocabulary > rows ? `the embedding has ${rows} rows` : `args.vocab_size is ${stated}`;
    throw new RestitchError("invalid", `the vocabulary should be ${vocabulary}, and ${found}`, {
      hint: "Check that the config is this model's",
    });
  }
  if (rows - vocabulary >= MOST_PADDING) {
    report.warn(
      `a vocabulary of ${vocabulary} cuts ${rows - vocabulary} rows off the embedding, which is more than padding`,
    );
  }
  if (!args) {
    if (configured) return configured;
    throw new RestitchError("invalid", "it has Megatron's names, and no args to describe the model", {
      hint: `Pass --config. ${TRY_RULES} if the model is of no known family`,
    });
  }

  const architecture = readArgs(args, vocabulary);
  assertTranslatable(args, args.file, "a Hugging Face config", `${TRY_RULES}, and pass --config`);
  const spec = [args.get("spec") ?? []].flat().join(" ");
  if (spec !== "" && spec !== "local")
    report.warn(`the run used --spec ${spec}, whose layers were taken to be Megatron's own`);
  if (configured) {
    const faults = differences(architecture, configured.architecture);
    if (faults.length === 0) return configured;
    const reason = `its args and the config describe different models (${faults.join("; ")})`;
    throw new RestitchError("invalid", reason, { hint: `Correct the config. ${DISTRUST_ARGS}` });
  }
  const made = configFor(architecture, embedding.dtype, args.file);
  report.warn("config.json was made from the run's args, and has no token ids");
  if (stated === undefined) {
    report.warn(
      `the args do not give the vocabulary's true size, so all ${rows} rows were kept: pass --config to trim the padding`,
    );
  }
  return made;
}
