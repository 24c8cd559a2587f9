// Trainers that build Megatron-Core's model in code store its `TransformerConfig` in place of `args`.

import { float, PyGlobal, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import type { ModelFiles } from "../../models/model-files.ts";
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import type { Args } from "./args.ts";
import { leastCommonMultiple } from "./buckets.ts";
import { layoutText } from "./pipeline.ts";

/** What a trainer keeps beside a `torch_dist` folder. */
export interface TrainerContext {
  /** Its settings, under the names that Megatron's `args` use. */
  readonly args: Args;
  /** The model's config and tokenizer. */
  readonly modelFiles: ModelFiles;
  readonly warnings?: readonly string[];
}

/** Fields that `args` has under another name. */
const ALIASES: Record<string, string> = {
  layernorm_epsilon: "norm_epsilon",
  layernorm_zero_centered_gamma: "apply_layernorm_1p",
  num_moe_experts: "num_experts",
  num_layers_in_first_pipeline_stage: "decoder_first_pipeline_num_layers",
  num_layers_in_last_pipeline_stage: "decoder_last_pipeline_num_layers",
  seq_length: "max_position_embeddings",
  seq_len_interpolation_factor: "rotary_seq_len_interpolation_factor",
  yarn_rotary_scaling_factor: "rotary_scaling_factor",
  yarn_mscale: "mscale",
  yarn_mscale_all_dim: "mscale_all_dim",
};

export async function readYaml(place: Place): Promise<unknown> {
  const [text, file] = [await place.readText(), place.path];
  const { parseYaml } = await import("../../storage/yaml.ts");
  // Looking for repeated keys takes quadratic time.
  const document = parseYaml(text, file, { uniqueKeys: false });
  const [error] = document.errors;
  if (error) throw new RestitchError("damaged", `it is not YAML: ${error.message.split("\n")[0]}`, { file });
  try {
    return document.toJS();
  } catch (cause) {
    throw new RestitchError("damaged", `it is not YAML: ${(cause as Error).message}`, { file, cause });
  }
}

/** The last part of the name of the Python function or class that a value stands for. */
export function targetOf(value: unknown): string | undefined {
  return isJsonObject(value) && typeof value._target_ === "string" ? value._target_.replace(/.*\./, "") : undefined;
}

export function activationOf(config: JsonObject): string {
  return targetOf(config.activation_func) ?? (config.gated_linear_unit === true ? "silu" : "gelu");
}

/** Scalars and lists of them. The rest of a config names Python functions and classes. */
export function plainFields(config: unknown): Record<string, PyValue> {
  const isPlain = (value: unknown): value is PyValue =>
    Array.isArray(value) ? value.every(isPlain) : value === null || typeof value !== "object";
  const fields = Object.entries(isJsonObject(config) ? config : {});
  return Object.fromEntries(
    fields.flatMap(([name, value]) => (!name.startsWith("_") && isPlain(value) ? [[name, value]] : [])),
  );
}

export function argsOf(config: JsonObject): Record<string, PyValue> {
  const fields = plainFields(config);
  for (const [name, alias] of Object.entries(ALIASES)) if (name in fields) fields[alias] ??= fields[name];
  const [gated, activation] = [config.gated_linear_unit === true, activationOf(config)];
  const groups = config.num_query_groups ?? config.num_attention_heads;
  const [layout, dtype] = [fields.pipeline_model_parallel_layout, targetOf(config.params_dtype)];
  return {
    ...fields,
    bias_gelu_fusion: config.bias_activation_fusion === true,
    swiglu: gated && activation === "silu",
    squared_relu: activation === "squared_relu",
    openai_gelu: activation === "openai_gelu",
    ...(gated && activation === "quick_gelu" && { quick_geglu: true }),
    group_query_attention: groups !== config.num_attention_heads,
    use_rope_scaling: typeof config.scale_factor === "number" || config.rope_scaling === true,
    ...(typeof config.scale_factor === "number" && { rope_scaling_factor: float(config.scale_factor) }),
    ...(typeof config.share_embeddings_and_output_weights === "boolean" && {
      untie_embeddings_and_output_weights: !config.share_embeddings_and_output_weights,
    }),
    ...(Array.isArray(layout) && { pipeline_model_parallel_layout: layoutText(layout) }),
    ...(dtype && { params_dtype: new PyGlobal("torch", dtype) }),
  };
}

/** A config does not count the job's ranks. No global tensor depends on that, so the fewest will do. */
export function withLeastDataParallelism(args: Args): Args {
  const { tp, dp, etp, ep } = args.degrees;
  return args.withDefaults({ data_parallel_size: leastCommonMultiple(tp * dp, etp * ep) / (tp * dp) });
}
