// Tells a step's own files from those that a user has put there, such as an export or evaluation results.
import { extraStateRanks } from "../formats/extra-state.ts";
import { CHECKPOINT_FILES, FORMATS } from "../formats/registry.ts";
import { isModelFileAmong } from "../models/model-files.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import { filesOf } from "../tensor/tensor.ts";

/** The folders that verl and transformers' Trainer make in a step. */
const TRAINER_FOLDER =
  /^((actor|critic)\/)?((huggingface|dist_ckpt|global_step\d+|pytorch_model_fsdp_\d+|optimizer_\d+)\/)?/;

/** What verl, Megatron-Bridge, Lightning and transformers' Trainer write beside the checkpoint. */
const TRAINER_FILES = [
  /^(data\.pt|(fsdp|transformer)_config\.json|lora_train_meta\.json)$/,
  /^(run_config\.yaml|train_state\.pt|meta\.pt)$/,
  /^(trainer_state\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py)$/,
  /^(training_args|optimizer|pytorch_model_fsdp)\.bin$/,
];

/** Shows that one of those trainers wrote the step, so that its `optimizer.pt` is no export. */
const TRAINER_MARK = /^(actor\/|run_config\.yaml$|trainer_state\.json$)/;

const WEIGHTS = /\.(safetensors|bin)$/;
const TRAINER_WEIGHTS = /^(model(-\d+-of-\d+)?|adapter_model)\.safetensors$/;

/** What opening a step has shown. */
export interface Content {
  readonly format: string;
  /** The patterns of the files that hold its tensors. */
  readonly tensorFiles: ReadonlySet<string>;
}

export interface StepFiles {
  /** Paths inside the step. */
  readonly names: readonly string[];
  /** Opens the step, so it is asked only where names leave doubt. An incomplete step has none. */
  content(): Promise<Content | undefined>;
}

/** Steps of one run differ in the numbers of their ranks and shards. */
const patternOf = (file: string): string => file.replace(/^critic\//, "actor/").replace(/\d[\d_]*/g, "#");

export function contentOf({ format, entries }: Snapshot, step: Place): Content {
  const paths = new Set<string>();
  for (const { value } of entries.filter(isTensorEntry)) for (const { name } of filesOf(value)) paths.add(name);
  return { format, tensorFiles: new Set(Array.from(paths, (path) => patternOf(path.slice(step.path.length + 1)))) };
}

/**
 * The first file of `step` that is not provably a part of it. Where a user could have chosen the same name, the proof
 * is that the step's tensors are in it, or that `kept`, a complete step of the same run, is built the same way.
 */
export async function findForeignFile(step: StepFiles, kept: StepFiles): Promise<string | undefined> {
  const keptPatterns = new Set(kept.names.map(patternOf));
  const innerNames = new Set(step.names.map((file) => file.replace(TRAINER_FOLDER, "")));
  const [paths, keptTops] = [new Set(step.names), new Set(kept.names.map((file) => file.split("/")[0]))];
  const isFromTrainer = step.names.some((file) => TRAINER_MARK.test(file));
  const holdsTensors = async (files: StepFiles, file: string): Promise<boolean> =>
    (await files.content())?.tensorFiles.has(patternOf(file)) === true;

  const isOwn = async (file: string): Promise<boolean> => {
    const inner = file.replace(TRAINER_FOLDER, "");
    const [top, ...deeper] = inner.split("/");
    const isInKept = keptPatterns.has(patternOf(file));
    if (isModelFileAmong(inner, innerNames)) return true;
    if (extraStateRanks([inner]).length > 0) return true;
    if (TRAINER_FILES.some((pattern) => pattern.test(inner))) return isInKept || isFromTrainer;
    // PEFT writes a model card with every adapter.
    if (file === "README.md") return isInKept && step.names.includes("adapter_config.json");
    if (FORMATS.some(({ owns }) => owns?.(file, paths))) return keptTops.has(top);
    if (!CHECKPOINT_FILES.some((pattern) => pattern.test(top))) return false;
    if (deeper.length > 0) return file.endsWith(".pt") && (isInKept || holdsTensors(step, file));
    if (!WEIGHTS.test(file)) return true;
    // A Trainer saves the model beside DeepSpeed's or FSDP's files, from which its tensors are read.
    if (isInKept && TRAINER_WEIGHTS.test(file) && kept.names.includes("trainer_state.json")) return true;
    if (isInKept && (await holdsTensors(kept, file))) return true;
    return (await holdsTensors(step, file)) && (await step.content())?.format === (await kept.content())?.format;
  };
  for (const file of step.names) if (!(await isOwn(file))) return file;
  return undefined;
}
