// A NeMo 2 checkpoint is Megatron's `torch_dist` in `weights/`. In place of `args` it has `context/model.yaml`.
import { dict, float, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { openSideFiles } from "../../state/side-files.ts";
import { isJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import type { ByteSource } from "../../tensor/source.ts";

export interface NemoContext {
  /** The model's config, under the names that Megatron's `args` use. */
  readonly args: PyDict;
  /** The tokenizer's files. */
  readonly modelFiles: ReadonlyMap<string, ByteSource>;
  readonly warnings: readonly string[];
}

/** Fields that `args` has under another name. */
const ALIASES: Record<string, string> = {
  layernorm_epsilon: "norm_epsilon",
  layernorm_zero_centered_gamma: "apply_layernorm_1p",
  num_moe_experts: "num_experts",
  seq_length: "max_position_embeddings",
  scale_factor: "rope_scaling_factor",
  seq_len_interpolation_factor: "rotary_seq_len_interpolation_factor",
};

/** The parts of Llama 3's rope scaling for which Megatron has no argument. */
const FIXED_ROPE_SCALING = { low_freq_factor: 1, high_freq_factor: 4, old_context_len: 8192 };

/** The context beside a `weights` folder, if there is one. */
export async function readNemoContext(weights: Place): Promise<NemoContext | undefined> {
  if (weights.name !== "weights") return undefined;
  const context = weights.parent.child("context");
  const file = context.child("model.yaml");
  if (!(await file.stat())) return undefined;
  const config = await readConfig(file);

  const listing = await context.list();
  const modelFiles = await openSideFiles(context, listing, isModelFile);
  if (listing.get("nemo_tokenizer")?.kind === "folder") {
    const folder = context.child("nemo_tokenizer");
    for (const [name, bytes] of await openSideFiles(folder, await folder.list(), isModelFile))
      modelFiles.set(name, bytes);
  }
  const warnings = Object.entries(FIXED_ROPE_SCALING)
    .filter(([field, fixed]) => (config[field] ?? fixed) !== fixed)
    .map(
      ([field, fixed]) => `${file.path} sets ${field} to ${config[field]}, and Megatron's args always mean ${fixed}`,
    );
  return { args: argsOf(config), modelFiles, warnings };
}

async function readConfig(file: Place): Promise<Record<string, unknown>> {
  const { parseYaml } = await import("../../storage/yaml.ts");
  // Looking for repeated keys takes quadratic time.
  const document = parseYaml(await file.readText(), file.path, { uniqueKeys: false });
  const [error] = document.errors;
  if (error) throw new RestitchError("damaged", `it is not YAML: ${error.message.split("\n")[0]}`, { file: file.path });
  let model: unknown;
  try {
    model = document.toJS();
  } catch (cause) {
    throw new RestitchError("damaged", `it is not YAML: ${(cause as Error).message}`, { file: file.path, cause });
  }
  if (isJsonObject(model) && isJsonObject(model.config)) return model.config;
  throw new RestitchError("damaged", "it has no `config`", { file: file.path });
}

function argsOf(config: Record<string, unknown>): PyDict {
  const fields: Record<string, PyValue> = {};
  for (const [name, value] of Object.entries(config)) {
    const plain = name.startsWith("_") ? undefined : plainValue(value);
    if (plain === undefined) continue;
    fields[name] = plain;
    if (Object.hasOwn(ALIASES, name)) fields[ALIASES[name]] ??= plain;
  }
  const gated = config.gated_linear_unit === true;
  const target = isJsonObject(config.activation_func) ? config.activation_func._target_ : undefined;
  const activation = typeof target === "string" ? target.slice(target.lastIndexOf(".") + 1) : gated ? "silu" : "gelu";
  const groups = config.num_query_groups ?? config.num_attention_heads;
  const scalesRope = typeof config.scale_factor === "number";
  return dict({
    ...fields,
    // Megatron has no such arguments. They keep what NeMo says by naming a class or a function.
    nemo_config: String(config._target_).replace(/.*\./, ""),
    nemo_activation: activation,
    bias_gelu_fusion: config.bias_activation_fusion === true,
    swiglu: gated && activation === "silu",
    squared_relu: activation === "squared_relu",
    openai_gelu: activation === "openai_gelu",
    group_query_attention: groups !== config.num_attention_heads,
    use_rope_scaling: scalesRope,
    ...(scalesRope && { rope_scaling_factor: float(config.scale_factor as number) }),
    ...(typeof config.share_embeddings_and_output_weights === "boolean" && {
      untie_embeddings_and_output_weights: !config.share_embeddings_and_output_weights,
    }),
  });
}

/** Scalars and lists of them. The rest of a config names Python functions and classes. */
function plainValue(value: unknown): PyValue | undefined {
  if (value === null || ["boolean", "number", "string"].includes(typeof value)) return value as PyValue;
  const items = Array.isArray(value) ? value.map(plainValue) : [undefined];
  return items.includes(undefined) ? undefined : (items as PyValue[]);
}
