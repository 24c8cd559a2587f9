// Megatron-Bridge keeps its settings in `run_config.yaml` and its data position in `train_state.pt`, inside each step.

import { dict, entriesOf, type PyValue } from "../../encodings/pickle/values.ts";
import { copiedFile, type OutputFile, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { isTokenizerFile, type ModelFiles } from "../../models/model-files.ts";
import { readScalars } from "../../state/scalars.ts";
import { sideFilesIn } from "../../state/side-files.ts";
import { readAll } from "../../storage/bytes.ts";
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import { type Place, readText } from "../../storage/place.ts";
import type { Tracker } from "../../storage/staging/tracker.ts";
import type { Listing } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";
import { dtypeOf } from "../torch/tensors.ts";
import { Args } from "./args.ts";
import { LATEST_TRAIN_STATE_FILE, RUN_CONFIG_FILE, TRAIN_STATE_FILE } from "./files.ts";
import {
  activationOf,
  argsOf,
  plainFields,
  readYaml,
  type TrainerContext,
  targetOf,
  withLeastDataParallelism,
} from "./transformer-config.ts";

/** The providers and layer specs that build Megatron-Core's own model from their fields alone. */
const PLAIN_PROVIDER =
  /^(GPT|GPTOSS|MLA|Mamba|Hybrid|Mistral|NemotronH|(Code)?Llama([23]\d?)?|Qwen[23]\d?(MoE|Next)?|Qwen35?VL(MoE)?|DeepSeek(V3)?|KimiK2|GLM(45|MoE))(Model)?Provider/;
const PLAIN_SPEC = /^((default|local|transformer_engine)_layer_spec|get_gpt_\w+_spec|get_transformer_block_with_\w+)$/;
const PROGRESS = ["consumed_train_samples", "skipped_train_samples", "consumed_valid_samples"];

export async function readBridgeContext(step: Place, listing: Listing): Promise<TrainerContext | undefined> {
  if (!listing.has(RUN_CONFIG_FILE)) return undefined;
  const file = step.child(RUN_CONFIG_FILE);
  const config = await readYaml(file);
  if (!isJsonObject(config) || !isJsonObject(config.model))
    throw new RestitchError("damaged", "it has no `model`", { file: file.path });
  const [ddp, train, rng] = [config.ddp, config.train, config.rng].map(plainFields);
  const spec = targetOf(config.model.transformer_layer_spec) === "local_layer_spec" && { transformer_impl: "local" };
  const args = new Args().with({ ...argsOf(config.model), ...spec }).withDefaults({
    ...plainFields(config.optimizer),
    overlap_grad_reduce: ddp.overlap_grad_reduce ?? false,
    fp8_param_gather: ddp.fp8_param_gather ?? false,
    ddp_bucket_size: ddp.bucket_size ?? null,
    data_parallel_random_init: rng.data_parallel_random_init ?? false,
    global_batch_size: train.global_batch_size ?? null,
    ...(listing.has(TRAIN_STATE_FILE) && (await readCounts(step.child(TRAIN_STATE_FILE), PROGRESS))),
    // Megatron has no such arguments.
    bridge_code: codeOf(config.model) ?? null,
    ...(isJsonObject(config.model.vision_config) && { vision_config: dict(plainFields(config.model.vision_config)) }),
  });
  const modelFiles = await sideFilesIn(step.child("tokenizer"), isTokenizerFile);
  return { args: withLeastDataParallelism(args), modelFiles };
}

/** The class or function, if any, that makes the model something which its fields do not say. */
function codeOf(model: JsonObject): string | undefined {
  const [provider, spec, activation] = [targetOf(model), targetOf(model.transformer_layer_spec), activationOf(model)];
  if (provider && !PLAIN_PROVIDER.test(provider)) return provider;
  if (spec && !PLAIN_SPEC.test(spec)) return spec;
  const known = model.gated_linear_unit === true ? ["silu", "quick_gelu"] : ["gelu", "squared_relu"];
  return known.includes(activation) ? undefined : activation;
}

async function readCounts(file: Place, wanted: readonly string[]): Promise<Record<string, number>> {
  const state = entriesOf(await readTorchFile(await file.open(), {}));
  const names = wanted.filter((name) => state?.has(name));
  const values = await readScalars(
    names.map((name) => state?.get(name) as PyValue),
    "a count of samples or steps",
  );
  return Object.fromEntries(names.map((name, at) => [name, values[at] ?? 0]));
}

/** Bridge's files among `sideFiles`, for a step with these `args`. A release has no data position. */
export async function bridgeFiles(sideFiles: ModelFiles, args: Args, isRelease: boolean): Promise<OutputFile[]> {
  const [config, state] = [sideFiles.get(RUN_CONFIG_FILE), sideFiles.get(TRAIN_STATE_FILE)];
  if (!config) return [];
  const { withYamlValues } = await import("../../storage/yaml.ts");
  return [
    textFile(RUN_CONFIG_FILE, withYamlValues(await readText(config), config.name, changedSettings(args))),
    ...(state && !isRelease ? [copiedFile(TRAIN_STATE_FILE, state)] : []),
  ];
}

/** Bridge's own tracker, for a step that has these files. Where there is none, Bridge goes by Megatron's. */
export async function bridgeTracker(sideFiles: ModelFiles, files: readonly OutputFile[]): Promise<Tracker["second"]> {
  const state = files.some(({ name }) => name === TRAIN_STATE_FILE) ? sideFiles.get(TRAIN_STATE_FILE) : undefined;
  return { name: LATEST_TRAIN_STATE_FILE, bytes: state && (await readAll(state)) };
}

export async function readBridgeTracker(file: Place): Promise<string> {
  return String((await readCounts(file, ["step"])).step);
}

/** Bridge goes by these to decide what a step holds, and whether its generators and its optimizer fit the job. */
function changedSettings(args: Args): Record<string, unknown> {
  const same = `tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size tensor_parallel_num_weight_shards sequence_parallel
    expert_tensor_parallel_num_weight_shards pipeline_model_parallel_layout hybrid_layer_pattern
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split make_vocab_size_divisible_by
    transformer_impl moe_grouped_gemm bf16 fp16`;
  return {
    ...Object.fromEntries(same.split(/\s+/).map((name) => [`model.${name}`, args.get(name) ?? null])),
    "model.num_layers_in_first_pipeline_stage": args.unevenness.first ?? null,
    "model.num_layers_in_last_pipeline_stage": args.unevenness.last ?? null,
    "model.params_dtype._target_": `torch.${dtypeOf(args.get("params_dtype"))}`,
    "checkpoint.save_optim": !args.flag("no_save_optim"),
    "checkpoint.save_rng": !args.flag("no_save_rng"),
  };
}
