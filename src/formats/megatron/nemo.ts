// A NeMo 2 checkpoint is Megatron's `torch_dist` in `weights/`. In place of `args` it has `context/model.yaml`.
// NeMo 1 has it in `model_weights/`, beside `model_config.yaml`.

import { RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { sideFilesIn } from "../../state/side-files.ts";
import { isJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { Args } from "./args.ts";
import { activationOf, argsOf, readYaml, type TrainerContext, targetOf } from "./transformer-config.ts";

/** The parts of Llama 3's rope scaling for which Megatron has no argument. */
const FIXED_ROPE_SCALING = { low_freq_factor: 1, high_freq_factor: 4, old_context_len: 8192 };

/** The context beside a `weights` folder, if there is one. */
export async function readNemoContext(weights: Place): Promise<TrainerContext | undefined> {
  if (weights.name === "model_weights") return readNemo1Context(weights.parent.child("model_config.yaml"));
  if (weights.name !== "weights") return undefined;
  const context = weights.parent.child("context");
  const file = context.child("model.yaml");
  if (!(await file.stat())) return undefined;
  const model = await readYaml(file);
  const config = isJsonObject(model) ? model.config : undefined;
  if (!isJsonObject(config)) throw new RestitchError("damaged", "it has no `config`", { file: file.path });

  const tokenizer = await sideFilesIn(context.child("nemo_tokenizer"), isModelFile);
  const modelFiles = new Map([...(await sideFilesIn(context, isModelFile)), ...tokenizer]);
  const warnings = Object.entries(FIXED_ROPE_SCALING)
    .filter(([field, fixed]) => (config[field] ?? fixed) !== fixed)
    .map(
      ([field, fixed]) => `${file.path} sets ${field} to ${config[field]}, and Megatron's args always mean ${fixed}`,
    );
  // Megatron has no such arguments. They keep what NeMo says by naming a class or a function.
  const named = { nemo_config: String(targetOf(config)), nemo_activation: activationOf(config) };
  return { args: new Args().with({ ...argsOf(config), ...named }), modelFiles, warnings };
}

/** Its fields are not Megatron's, so a config must describe the model. Only what no config can say is taken. */
async function readNemo1Context(file: Place): Promise<TrainerContext | undefined> {
  if (!(await file.stat())) return undefined;
  const config = await readYaml(file);
  const isZeroCentered =
    isJsonObject(config) && (config.normalization === "layernorm1p" || config.layernorm_zero_centered_gamma === true);
  return { args: new Args().with(isZeroCentered ? { apply_layernorm_1p: true } : {}), modelFiles: new Map() };
}
