import { RestitchError } from "../../errors.ts";
import { CONFIG_FILE, gatherModelFiles, isModelFile } from "../../models/model-files.ts";
import { option } from "../../option-names.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { isJsonObject, type JsonObject, parseJsonObject } from "../../storage/json.ts";
import { locate } from "../../storage/locate.ts";
import { readText } from "../../storage/place.ts";
import type { Factors } from "./names.ts";

export const ADAPTER_CONFIG_FILE = "adapter_config.json";

/** With one of these, or any `use_` but `use_rslora`, an adapter is more than `W + s·BA`. */
const VARIANT_KEYS = [
  "lora_bias",
  "target_parameters",
  "trainable_token_indices",
  "layer_replication",
  "alora_invocation_tokens",
  "arrow_config",
];

export interface AdapterConfig {
  readonly file: string;
  readonly text: string;
  readonly json: JsonObject;
}

/** The snapshot with the files that `--config` names. Here that may be an adapter's config in place of a model's. */
export async function withGivenConfig(snapshot: Snapshot, path: string | undefined): Promise<Snapshot> {
  if (path === undefined) return snapshot;
  const place = await locate(path);
  const isFolder = (await place.stat())?.kind === "folder";
  const isAdapter = isFolder
    ? !(await place.child(CONFIG_FILE).stat()) && (await place.child(ADAPTER_CONFIG_FILE).stat())
    : /"(lora_alpha|peft_type)"\s*:/.test(await place.readText());
  if (!isAdapter) return { ...snapshot, sideFiles: await gatherModelFiles(snapshot, path) };
  const folder = isFolder ? place : place.parent;
  const beside = await openSideFiles(folder, await folder.list(), isModelFile);
  if (!isFolder) beside.set(ADAPTER_CONFIG_FILE, await place.open());
  return { ...snapshot, sideFiles: new Map([...snapshot.sideFiles, ...beside]) };
}

/** Tensors do not show an adapter's alpha, and a wrong one gives a model that runs, so the config is required. */
export async function readAdapterConfig({ sideFiles, origin }: Snapshot): Promise<AdapterConfig> {
  const bytes = sideFiles.get(ADAPTER_CONFIG_FILE);
  if (!bytes) {
    throw new RestitchError("not-found", `it has no ${ADAPTER_CONFIG_FILE}, so the adapter's lora_alpha is unknown`, {
      file: origin,
      hint: `Put the one it was trained with beside it, or give that to ${option("config")}. For plain LoRA {"lora_alpha": N} is enough`,
    });
  }
  const [file, text] = [bytes.name, await readText(bytes)];
  const json = parseJsonObject(text, file);
  const isVariant = (key: string): boolean =>
    VARIANT_KEYS.includes(key) || (key.startsWith("use_") && key !== "use_rslora");
  const isSet = (value: unknown): boolean => (Array.isArray(value) ? value.length > 0 : Boolean(value));
  const variant =
    (json.peft_type ?? "LORA") === "LORA"
      ? Object.keys(json).find((key) => isVariant(key) && isSet(json[key]))
      : "peft_type";
  if (variant) {
    throw new RestitchError(
      "unsupported",
      `adapters with ${variant} = ${JSON.stringify(json[variant])} are not supported`,
      {
        file,
        hint: "Use peft itself for this one",
      },
    );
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
      throw new RestitchError("unsupported", `the ${patterns} ${JSON.stringify(pattern)} cannot be read`, {
        file,
        cause,
      });
    }
    if (expression.test(module)) return value;
  }
  return json[general];
}

/** The `s` of `W + s·BA`. */
export function scaleOf(config: AdapterConfig, module: string, { a }: Factors): number {
  const where = { file: config.file, tensor: a.name };
  const [rank] = a.value.shape;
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
