// Which model a Megatron checkpoint holds, from its `args`, a config, or both.

import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { differences } from "./architecture.ts";
import { withStoredMtp } from "./blocks/mtp.ts";
import { configFor, type Model, tryRules } from "./config.ts";
import type { Fields } from "./fields.ts";
import { readArgs, vocabularyOf } from "./megatron/args.ts";
import { ropeWithoutFlags } from "./megatron/rope.ts";

/** What Megatron may have padded to a multiple of, on each tensor-parallel rank, where the args do not say. */
const LIKELY_DIVISORS = Array.from({ length: 12 }, (_, power) => 2 ** power);
/** Specs that build Megatron-Core's own layers. */
const PLAIN_SPEC = /^(|local|megatron\.core\.models\.(gpt|mamba|hybrid)\.\2_layer_specs (get_gpt_\w+|\2_stack_spec))$/;

export function assertTranslatable(obstacles: readonly string[], file: string, to: string, hint?: string): void {
  if (obstacles.length === 0) return;
  const reason = `${obstacles.join("; ")}: this affects logits, and cannot be translated to ${to}`;
  throw new RestitchError("unsupported", reason, { file, hint });
}

/** Refuses, unless it is allowed, a model whose weights translate although its logits will differ a little. */
export function assertExact({ family, architecture }: Model, report: Report): void {
  const reason = family.inexact?.(architecture);
  if (reason) report.refuseUnlessAllowed("architecture", `${reason}, so logits would differ slightly`);
}

/** Refuses, unless it is allowed, a model that Megatron's command line would load as some other model. */
export function assertHasFlags({ family, architecture }: Model, report: Report): void {
  const lacking = family.bridgeOnly?.modules ?? ropeWithoutFlags(architecture).join(" and ");
  if (!lacking) return;
  report.refuseUnlessAllowed("architecture", `Megatron has no flag for ${lacking}, without which logits differ`, {
    hint: "Train it with Megatron-Bridge, or with a model that you build in code",
  });
}

function padsTo(vocabulary: number, rows: number, args: Fields | undefined): boolean {
  const divisor = args?.optionalSize("make_vocab_size_divisible_by");
  const tp = args?.size("tensor_model_parallel_size", 1) ?? 1;
  return (divisor ? [divisor] : LIKELY_DIVISORS).some((it) => Math.ceil(vocabulary / (it * tp)) * it * tp === rows);
}

/** `names` are the weights'. `text` is a config that was made for want of one. */
export function identify(
  args: Fields | undefined,
  configured: Model | undefined,
  embedding: Tensor,
  report: Report,
  names: readonly string[] = [],
): Model & { text?: string } {
  const [rows] = embedding.shape;
  const stated = args && vocabularyOf(args);
  const vocabulary = configured?.architecture.vocabulary ?? stated ?? rows;
  const hint = "Check that the config is this model's";
  const wanted = `the vocabulary should be ${vocabulary}`;
  if (vocabulary > rows) throw new RestitchError("invalid", `${wanted}, and the embedding has ${rows} rows`, { hint });
  if (vocabulary < rows && (stated === undefined ? !padsTo(vocabulary, rows, args) : vocabulary < stated)) {
    const found = stated === undefined ? `Megatron would not pad that to ${rows} rows` : `args.vocab_size is ${stated}`;
    const reason = `${wanted}, and ${found}: trained rows of the embedding would be cut off`;
    report.refuseUnlessAllowed("vocabulary-cut", reason, { hint });
  }
  if (!args) {
    if (configured) return configured;
    throw new RestitchError("invalid", "it has Megatron's names, and no args to describe the model", {
      hint: `Pass ${option("config")}. ${tryRules()} if the model is of no known family`,
    });
  }

  const architecture = withStoredMtp(readArgs(args, vocabulary), names);
  assertTranslatable(args.obstacles, args.file, "a Hugging Face config", `${tryRules()}, and pass ${option("config")}`);
  const spec = [args.get("spec") ?? []].flat().join(" ");
  if (!PLAIN_SPEC.test(spec)) {
    const reason = `the run used --spec ${spec}, whose layers may compute something other than Megatron's own`;
    report.refuseUnlessAllowed("architecture", reason, { file: args.file });
  }
  if (configured) {
    const unstated = configured.family.bridgeOnly?.traits;
    // A fork of Megatron-LM has no args for the tower.
    const { tower = configured.architecture.tower } = architecture;
    const faults = differences({ ...architecture, tower }, configured.architecture).filter((it) => !unstated?.test(it));
    if (faults.length === 0) return configured;
    const reason = `its args and the config describe different models (${faults.join("; ")})`;
    throw new RestitchError("invalid", reason, {
      hint: `Correct the config. If the args are wrong, leave them out with ${option("exclude", ["args"])}`,
    });
  }
  const made = configFor(architecture, embedding.dtype, args.file);
  report.warn("config.json was made from the run's args, and has no token ids");
  if (stated === undefined) {
    report.warn(
      `the args do not give the vocabulary's true size, so all ${rows} rows were kept: pass ${option("config")} to trim the padding`,
    );
  }
  return made;
}
