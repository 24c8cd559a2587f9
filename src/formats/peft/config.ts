import { RestitchError } from "../../errors.ts";
import { ADAPTER_CONFIG_FILE } from "../../models/model-files.ts";
import { option } from "../../option-names.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { isJsonObject, type JsonObject, parseJsonObject } from "../../storage/json.ts";
import { readText } from "../../storage/place.ts";
import type { ByteSource } from "../../tensor/source.ts";
import type { Factors } from "./names.ts";

/** verl keeps `r`, `lora_alpha` and `task_type` here, in place of an adapter's config. */
const TRAINER_CONFIG_FILE = "lora_train_meta.json";

/** With one of these, or any `use_*` or `*_config` that is not known to be plain, an adapter is neither LoRA nor DoRA. */
const VARIANT_KEYS = ["lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens"];
const PLAIN_KEY = /^(use_(rslora|dora)|(megatron|runtime|loftq|eva|corda|astra|lora_ga)_config)$/;

export interface AdapterConfig {
  readonly file: string;
  readonly text: string;
  readonly json: JsonObject;
}

export function adapterConfigFile({ sideFiles }: Snapshot): ByteSource | undefined {
  return sideFiles.get(ADAPTER_CONFIG_FILE) ?? sideFiles.get(TRAINER_CONFIG_FILE);
}

/** Tensors do not show an adapter's alpha, and a wrong one gives a model that runs, so the config is required. */
export async function readAdapterConfig(snapshot: Snapshot): Promise<AdapterConfig> {
  const bytes = adapterConfigFile(snapshot);
  if (!bytes) {
    throw new RestitchError("not-found", `it has no ${ADAPTER_CONFIG_FILE}, so the adapter's lora_alpha is unknown`, {
      file: snapshot.origin,
      hint: `Put the one it was trained with beside it, or give that to ${option("config")}. For plain LoRA {"lora_alpha": N} is enough`,
    });
  }
  const [file, text] = [bytes.name, await readText(bytes)];
  const json = parseJsonObject(text, file);
  const isVariant = (key: string): boolean =>
    VARIANT_KEYS.includes(key) || (/^use_|_config$/.test(key) && !PLAIN_KEY.test(key));
  const isSet = (value: unknown): boolean => (Array.isArray(value) ? value.length > 0 : Boolean(value));
  const variant =
    (json.peft_type ?? "LORA") === "LORA"
      ? Object.keys(json).find((key) => isVariant(key) && isSet(json[key]))
      : "peft_type";
  if (variant) {
    const reason = `adapters with ${variant} = ${JSON.stringify(json[variant])} are not supported`;
    const hint = "Use peft itself for this one";
    throw new RestitchError("unsupported", reason, { file, hint });
  }
  return { file, text, json };
}

/** A setting for one module: that of the first pattern that matches its name, or else the general one. */
function settingFor({ json, file }: AdapterConfig, module: string, general: string, patterns: string): unknown {
  const overrides = json[patterns];
  for (const [pattern, value] of Object.entries(isJsonObject(overrides) ? overrides : {})) {
    let expression: RegExp;
    try {
      // Python reads \A and \Z as anchors, and JavaScript would silently read them as letters.
      expression = new RegExp(`^(.*\\.)?(${pattern.replace(/\\./g, (it) => ({ "\\A": "^", "\\Z": "$" })[it] ?? it)})$`);
    } catch (cause) {
      const reason = `the ${patterns} ${JSON.stringify(pattern)} cannot be read`;
      throw new RestitchError("unsupported", reason, { file, cause });
    }
    if (expression.test(module)) return value;
  }
  return json[general];
}

export function targetParameters({ json }: AdapterConfig): string[] {
  return Array.isArray(json.target_parameters) ? json.target_parameters.map(String) : [];
}

/** The names that `target_parameters` would match among a module's own parameters. */
export function parametersTargeted(config: AdapterConfig, module: string): string[] {
  const names = targetParameters(config).flatMap((target) => {
    const name = `${module}.${target.split(".").at(-1)}`;
    return name === target || name.endsWith(`.${target}`) ? name : [];
  });
  return [...new Set(names)];
}

/** The `s` of `W + s·BA`. `module` is a parameter's name if that was the target, and its factors serve all `experts`. */
export function scaleOf(config: AdapterConfig, module: string, { a, magnitude }: Factors, experts = 1): number {
  const where = { file: config.file, tensor: a.name };
  if ((config.json.use_dora ?? Boolean(magnitude)) !== Boolean(magnitude)) {
    const reason = `it has ${magnitude ? "a" : "no"} DoRA magnitude, and the config says use_dora = ${config.json.use_dora}`;
    throw new RestitchError("invalid", reason, where);
  }
  const rank = a.value.shape[0] / experts;
  const declared = settingFor(config, module, "r", "rank_pattern") ?? rank;
  if (declared !== rank) {
    const hint = "The config may be that of another adapter";
    const reason = `it has rank ${rank}, and the config says ${JSON.stringify(declared)}`;
    throw new RestitchError("invalid", reason, { ...where, hint });
  }
  const alpha = settingFor(config, module, "lora_alpha", "alpha_pattern");
  if (typeof alpha === "string")
    throw new RestitchError("invalid", `its lora_alpha is ${JSON.stringify(alpha)}, and should be a number`, where);
  if (typeof alpha !== "number" || !Number.isFinite(alpha))
    throw new RestitchError("invalid", "the config gives it no lora_alpha", where);
  return alpha / (config.json.use_rslora ? Math.sqrt(rank) : rank);
}

/** Whether peft copies and trains the module that holds this tensor. */
export function isModuleToSave({ json }: AdapterConfig, name: string): boolean {
  const modules = Array.isArray(json.modules_to_save) ? json.modules_to_save : [];
  return modules.some((module) => name.includes(`${module}.`));
}
