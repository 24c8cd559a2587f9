// A Hugging Face config, to a model and from one.

import { PyFloat } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { JsonObject } from "../storage/json.ts";
import { type Architecture, differences } from "./architecture.ts";
import { mtpLayersOf, withMtp } from "./blocks/mtp.ts";
import type { Dropout, Family } from "./family.ts";
import { Fields } from "./fields.ts";
import { FAMILIES } from "./registry.ts";

export interface Model {
  readonly family: Family;
  readonly architecture: Architecture;
  readonly dropout: Dropout;
  /** Settings that affect logits, and that `architecture` does not hold. */
  readonly obstacles: readonly string[];
}

export const tryRules = (): string => `Map the tensors with ${option("rules")}`;

export function familyOf(config: JsonObject | undefined): Family | undefined {
  return FAMILIES.find(({ modelType }) => modelType === config?.model_type);
}

export function modelOfConfig(config: JsonObject, file: string): Model {
  const family = familyOf(config);
  if (!family) {
    const known = FAMILIES.map(({ modelType }) => modelType).join(", ");
    const reason = `model_type ${JSON.stringify(config.model_type ?? null)} is none of the known families (${known})`;
    throw new RestitchError("unsupported", reason, { file, hint: tryRules() });
  }
  const fields = new Fields({ ...family.defaults, ...config }, file);
  const architecture = family.readConfig(fields);
  // Code of the model's own could compute anything from the same weights.
  const code = fields.inner("auto_map");
  if (String(code.get("AutoModelForCausalLM")).split("--").at(-1) !== `${family.publishedCode}.${family.className}`)
    code.expect({ AutoModelForCausalLM: undefined });
  const dropout = family.readDropout?.(fields) ?? { attention: fields.number("attention_dropout", 0), hidden: 0 };
  return { family, architecture, dropout, obstacles: fields.obstacles };
}

/** The family whose config says exactly this, and that config's text. */
export function configFor(architecture: Architecture, dtype: string, file: string): Model & { text: string } {
  const attempts = FAMILIES.filter((family) => family.suits?.(architecture) ?? true).map((family) => {
    const text = printConfig({
      architectures: [family.className],
      model_type: family.modelType,
      ...family.writeConfig(architecture),
      // Left out, these would default to another tokenizer's.
      bos_token_id: null,
      eos_token_id: null,
      dtype,
      torch_dtype: dtype,
    });
    const read = modelOfConfig(JSON.parse(text), file);
    const described = mtpLayersOf(architecture) > 0 ? read.architecture : withMtp(read.architecture, 0);
    return { ...read, text, faults: [...differences(architecture, described), ...read.obstacles] };
  });
  const [{ family, dropout, text, faults }] = attempts.sort((a, b) => a.faults.length - b.faults.length);
  if (faults.length === 0) return { family, architecture, dropout, obstacles: [], text };
  const reason = `no known family has this architecture; against ${family.modelType}, the nearest, it has ${faults.join("; ")}`;
  throw new RestitchError("unsupported", reason, { file, hint: `${tryRules()}, and pass ${option("config")}` });
}

/** JSON in which `10000.0` stays a float, as transformers' type checks require. */
function printConfig(config: JsonObject): string {
  const marked = (_: string, value: unknown) => (value instanceof PyFloat ? `float:${value.value.toFixed(1)}` : value);
  const text = JSON.stringify(config, marked, 2);
  return `${text.replace(/"float:([^"]+)"/g, "$1")}\n`;
}
