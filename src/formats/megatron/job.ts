// A snapshot as a Megatron job in the layout to be written. Both formats are written from this.

import { entriesOf, float, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { copiedFile, type OutputFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { flagOf } from "../../models/blocks/block.ts";
import type { Spec } from "../../models/blocks/module.ts";
import { keepModelFiles } from "../../models/model-files.ts";
import { option } from "../../option-names.ts";
import { type Entry, entryAt, nameOf } from "../../state/entry.ts";
import { parametersOf } from "../../state/optimizer.ts";
import type { Report } from "../../state/report.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { nest } from "../../state/tree.ts";
import { assertCovered } from "../../tensor/cover.ts";
import { isFloat } from "../../tensor/dtype.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { type Iteration, stepFolderName, TRACKER_FILE } from "../run-folder.ts";
import { dtypeGlobal, dtypeOf } from "../torch/tensors.ts";
import type { Output, WriteContext } from "../writer.ts";
import { Args } from "./args.ts";
import { bridgeFiles, bridgeTracker, readBridgeTracker } from "./bridge.ts";
import { constantSchedule } from "./chain.ts";
import { PARTIAL_ARGS } from "./files.ts";
import { type JobOptimizer, takeOptimizer } from "./job-optimizer.ts";
import { rngName } from "./logical.ts";
import { Modules } from "./modules.ts";
import { isExtraState, isVocabulary } from "./names.ts";
import { type Rank, savingRanks } from "./ranks.ts";
import { layoutFlags, STAGE_FIELDS, withLayout } from "./target-layout.ts";
import { padRows, withPaddedVocabulary } from "./vocabulary.ts";

export type CheckpointFormat = "torch_dist" | "torch";

export interface Job {
  readonly args: Args;
  readonly modules: Modules;
  readonly iteration: Iteration;
  /** Under the spec's names, with the vocabulary padded. */
  readonly weights: ReadonlyMap<string, Tensor>;
  readonly optimizer: JobOptimizer | undefined;
  /** What every rank saves alike, the optimizer aside. */
  readonly common: PyDict;
  /** What modules saved besides their parameters, by the name it has in the model. */
  readonly extraStates: ReadonlyMap<string, PyValue>;
  /** Absent where the random number generators do not fit the new layout. */
  readonly rngOf: ((rank: Rank) => PyValue) | undefined;
  /** Puts the step's files in a run folder, with the config and the tokenizer. */
  output(files: readonly OutputFile[]): Output;
}

/** Without these, Megatron's check of a checkpoint's `args` fails, so it is better to write none. */
const CHECKED_ARGS = ["num_layers", "hidden_size", "num_attention_heads"];
const NO_PROGRESS = { consumed_train_samples: 0, skipped_train_samples: 0, consumed_valid_samples: 0 };

export async function prepareJob(snapshot: Snapshot, context: WriteContext, format: CheckpointFormat): Promise<Job> {
  const { options, report } = context;
  const byName = new Map(snapshot.entries.map((entry) => [entry.name, entry]));
  const source = new Args(byName.get("args")?.value);
  const spec = options.spec ?? (source.get("transformer_impl") === "local" ? "local" : "te");
  if (spec !== "te" && spec !== "local") throw new RestitchError("invalid", `spec must be te or local, not ${spec}`);

  const found = parametersOf(snapshot);
  const given = new Modules(new Map(Array.from(found, ([name, { weight }]) => [name, weight.value])), source);
  assertMegatronNames(given, [...found.keys()]);
  if (spec !== given.spec && options.spec) assertSpecKnown(given, spec);
  const parameters = new Map(Array.from(found, ([name, it]) => [given.respell(name, spec), it]));
  if (parameters.size < found.size) throw new RestitchError("invalid", "it has a norm under both of its names");
  const older = [...found.keys()].find((name) => !name.includes("norm") && !parameters.has(name));
  if (older && format === "torch")
    report.warn(`the files are for Megatron 0.19, which calls ${older} ${given.respell(older, spec)}`);
  const weights = new Map<string, Tensor>();
  for (const [name, { weight, rounded = weight }] of parameters) {
    assertCovered(rounded.value, rounded.name);
    weights.set(name, rounded.value);
  }

  let args = withModel(withLayout(source, weights, options), given, weights, spec, format);
  const rows = weights.get(given.embedding)?.shape[0];
  if (rows !== undefined) args = withPaddedVocabulary(args, rows, source.degrees.tp, report);
  const fit = (name: string, tensor: Tensor): Tensor =>
    isVocabulary(name) ? padRows(tensor, args.number("padded_vocab_size") ?? 0) : tensor;
  for (const [name, tensor] of weights) weights.set(name, fit(name, tensor));

  const optimizer = await takeOptimizer({ snapshot, parameters, args, fit }, context);
  if (optimizer) assertSamePrecision(source, args);
  const stored = numberOf(byName.get("iteration")?.value);
  const isResumable = optimizer || (stored !== undefined && snapshot.iteration !== "release" && byName.has("args"));
  const iteration = isResumable ? (stored ?? optimizer?.step ?? 0) : "release";
  const rng = iteration === "release" ? undefined : takeRng(byName, source, args, format);
  args = args.with({
    ...optimizer?.changedArgs,
    no_save_optim: !optimizer,
    no_save_rng: !rng,
    ...(iteration === "release" && NO_PROGRESS),
  });

  const { common, extraStates } = takeOthers(snapshot.entries, new Set(rng?.entries), report);
  const hasArgs = CHECKED_ARGS.every((name) => args.get(name) !== undefined);
  if (hasArgs) common.set("args", args.toNamespace());
  // Nothing else in per-rank files says how they are cut, or that the output layer is a copy of the embedding.
  else if (format === "torch") common.set(PARTIAL_ARGS, args.toNamespace());
  else if (byName.has("args")) report.omit(byName.get("args") as Entry, "too few for Megatron to check");
  common.set("checkpoint_version", float(3)).set("iteration", iteration === "release" ? 0 : iteration);

  const flags = [`--ckpt-format ${format}`, ...layoutFlags(args), ...modelFlags(args, format)];
  if (optimizer) flags.push(...["bf16", "fp16"].filter((it) => args.flag(it) && !source.flag(it)).map(flagOf));
  if (optimizer) flags.push(...optimizer.flags);
  if (optimizer && !common.has("opt_param_scheduler")) {
    common.set("opt_param_scheduler", constantSchedule(optimizer.chain[0].groups, args));
    flags.push("--override-opt_param-scheduler");
    report.warn("the source has no scheduler or data position of Megatron's, so both start from the beginning");
  }
  if (iteration !== "release") flags.push(...(optimizer ? [] : ["--no-load-optim"]), ...(rng ? [] : ["--no-load-rng"]));
  else if (hasArgs && args.get("tokenizer_type") === undefined) flags.push("--finetune");
  const needsBridge = args.get("vision_config") !== undefined;
  if (iteration !== "release" && hasArgs && !needsBridge && args.get("tokenizer_type") === undefined) {
    report.warn(
      "the args name no tokenizer_type, without which Megatron does not resume a job that has --vocab-file: " +
        "give it the tokenizer with --tokenizer-model instead",
    );
  }
  const unwanted = unwantedFlags(args, source, format);
  if (unwanted.length > 0) flags.push(`(and without ${unwanted.join(" ")})`);
  report.warn(needsBridge ? bridgeAdvice(format, iteration) : `load it in Megatron with ${flags.join(" ")}`);

  const forBridge = await bridgeFiles(snapshot.sideFiles, args, iteration === "release");
  const secondTracker = await bridgeTracker(snapshot.sideFiles, forBridge);
  const sideFiles = new Map(snapshot.sideFiles);
  for (const { name } of forBridge) sideFiles.delete(name);
  const modelFiles = await keepModelFiles(sideFiles, report);
  const output = (files: readonly OutputFile[]): Output => ({
    kind: "run",
    step: stepFolderName(iteration),
    files: [...Array.from(modelFiles, ([name, bytes]) => copiedFile(name, bytes)), ...forBridge, ...files],
    tracker: { name: TRACKER_FILE, text: String(iteration), second: secondTracker },
    readSecondTracker: readBridgeTracker,
  });
  return {
    args,
    modules: new Modules(weights, args),
    iteration,
    weights,
    optimizer,
    common,
    extraStates,
    rngOf: rng?.of,
    output,
  };
}

/** How to load a model that only Megatron-Bridge builds. */
function bridgeAdvice(format: CheckpointFormat, iteration: Iteration): string {
  const setting = iteration === "release" ? "pretrained_checkpoint" : "load";
  return format === "torch"
    ? `Megatron-LM has no such model, and Megatron-Bridge loads no per-rank files: to train, use ${option("to", "megatron")}`
    : `Megatron-LM has no such model: give the folder to Megatron-Bridge as checkpoint.${setting}`;
}

function assertMegatronNames({ embedding, stacks }: Modules, names: readonly string[]): void {
  if (names.includes(embedding) || stacks.has("decoder")) return;
  throw new RestitchError("unsupported", "its weights do not have Megatron's names, such as decoder.layers.0.*", {
    tensor: names[0],
    hint: `Give ${option("config")} for a model of a known family, or rename the tensors with ${option("rules")}`,
  });
}

/** A module that no block describes may be named, fused or cut differently under the other spec. */
function assertSpecKnown(modules: Modules, spec: Spec): void {
  const tensor = modules.findUndescribed();
  if (tensor === undefined) return;
  throw new RestitchError("unsupported", `it is not known how the ${spec} spec names the parameters of its layer`, {
    tensor,
    hint: `Keep ${option("spec", modules.spec)}`,
  });
}

function withModel(
  args: Args,
  { layers, embedding, outputLayer }: Modules,
  weights: ReadonlyMap<string, Tensor>,
  spec: Spec,
  format: CheckpointFormat,
): Args {
  const stated = args.number("num_layers") ?? layers;
  if (stated !== layers)
    throw new RestitchError("invalid", `args.num_layers is ${stated}, and it has ${layers} layers`);
  const dtype = [weights.get(embedding), ...weights.values()].find((weight) => weight && isFloat(weight.dtype))?.dtype;
  return args.with({
    ckpt_format: format,
    ...(args.flag("use_megatron_fsdp") && { use_megatron_fsdp: false }),
    use_dist_ckpt: format === "torch_dist",
    transformer_impl: spec === "te" ? "transformer_engine" : "local",
    use_distributed_optimizer: args.get("use_distributed_optimizer") ?? true,
    ...(spec === "local" && { moe_grouped_gemm: false }),
    ...(format === "torch" && args.flag("moe_use_legacy_grouped_gemm") && { moe_use_legacy_grouped_gemm: false }),
    ...(format === "torch" && args.flag("mla_down_proj_fusion") && { mla_down_proj_fusion: false }),
    ...(weights.has(embedding) && { untie_embeddings_and_output_weights: weights.has(outputLayer) }),
    ...(dtype && { params_dtype: dtypeGlobal(dtype), bf16: dtype === "bfloat16", fp16: dtype === "float16" }),
    ...(dtype === "bfloat16" && !args.flag("bf16") && { accumulate_allreduce_grads_in_fp32: true }),
    // These two decide how optimizer state is laid out, in ways that per-rank files cannot or need not follow.
    overlap_param_gather_with_optimizer_step: false,
    ...(format === "torch" ? { use_layer_wise_param_layout: false } : { dist_ckpt_optim_fully_reshardable: true }),
  });
}

/** Weights cast from 16 bits to another type would no longer be their masters rounded. */
function assertSamePrecision(source: Args, args: Args): void {
  const [before, after] = [source, args].map((each) => dtypeOf(each.get("params_dtype")));
  // Megatron-FSDP saves only the masters, whatever the job computed in.
  if (source.get("ckpt_format") === "fsdp_dtensor" && after === "float32") return;
  if (source.get("optimizer") === undefined || !before || before === "float32" || before === after) return;
  throw new RestitchError("invalid", `the optimizer state belongs to a ${before} job, and the weights are ${after}`, {
    hint: `Leave out ${option("dtype")}, or pass ${option("weightsOnly")}`,
  });
}

function modelFlags(args: Args, format: CheckpointFormat): string[] {
  const flags = [`--transformer-impl ${args.get("transformer_impl")}`];
  const divisor = args.number("make_vocab_size_divisible_by");
  if (divisor !== undefined) flags.push(`--make-vocab-size-divisible-by ${divisor}`);
  if (format === "torch" && args.flag("moe_grouped_gemm")) flags.push("--moe-grouped-gemm");
  if (args.isLayerWise && !args.flag("use_layer_wise_param_layout")) flags.push("--no-use-layer-wise-param-layout");
  return flags;
}

/** What the source's job was started with, or any job might be, that does not fit what is written. */
function unwantedFlags(args: Args, source: Args, format: CheckpointFormat): string[] {
  const fusions = ["moe_use_legacy_grouped_gemm", "mla_down_proj_fusion"];
  const dropped = [...STAGE_FIELDS, "overlap_param_gather_with_optimizer_step", "use_megatron_fsdp", ...fusions].filter(
    (field) => source.get(field) && !args.get(field),
  );
  // Such a job looks for other keys in per-rank files, and silently keeps its random experts.
  if (format === "torch" && args.get("num_experts") && !args.flag("moe_grouped_gemm")) dropped.push("moe_grouped_gemm");
  return dropped.map(flagOf);
}

/** Each model-parallel rank has generators of its own, so they are kept only where those ranks stay the same. */
function takeRng(
  byName: ReadonlyMap<string, Entry>,
  source: Args,
  args: Args,
  format: CheckpointFormat,
): { entries: Entry[]; of: (rank: Rank) => PyValue } | undefined {
  const axes = ["tp", "pp", "ep", ...(source.flag("data_parallel_random_init") ? (["dp"] as const) : [])] as const;
  if (axes.some((axis) => source.degrees[axis] !== args.degrees[axis])) return undefined;
  const entryOf = (rank: Rank): Entry | undefined =>
    (format === "torch" ? byName.get(nameOf(rngName(rank))) : undefined) ??
    byName.get(nameOf(rngName({ ...rank, ep: 0 })));
  const entries = savingRanks(args.degrees).map(entryOf);
  if (entries.some((entry) => !entry || entry.damage)) return undefined;
  return { entries: entries as Entry[], of: (rank) => entryOf(rank)?.value ?? null };
}

/** Sorts out what is neither a weight nor optimizer state, and reports what has no place. */
function takeOthers(
  entries: readonly Entry[],
  rng: ReadonlySet<Entry>,
  report: Report,
): Pick<Job, "common" | "extraStates"> {
  const isFromMegatron = entries.some(({ name }) => name === "checkpoint_version");
  const others = entries.filter((entry) => entry.role?.kind === "other" && entry.name !== "args" && !rng.has(entry));
  // verl's name for Megatron's scheduler.
  const hasAlias = entries.some(({ name }) => name === "lr_scheduler.lr_decay_style");
  const respelled = (entry: Entry): Entry =>
    hasAlias && entry.path[0] === "lr_scheduler"
      ? entryAt(entry.path.with(0, "opt_param_scheduler"), entry.value)
      : entry;
  const kept = report.keep(others.map(respelled), ({ name }) => {
    if (/^(rng_state|rerun_state_machine)/.test(name)) return "per-rank state, which does not fit the new layout";
    if (isExtraState(name) || name === "iteration" || name.startsWith("opt_param_scheduler.")) return false;
    return (!isFromMegatron || name.includes("/shard_")) && "Megatron has no place for it";
  });
  const shared = kept.filter(({ name }) => !isExtraState(name));
  return {
    common: new Map(shared.length > 0 ? entriesOf(nest(shared)) : []),
    extraStates: new Map(kept.filter(({ name }) => isExtraState(name)).map(({ name, value }) => [name, value])),
  };
}
