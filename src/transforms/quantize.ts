// Block-scaled float8, as transformers' `Fp8Quantize` makes it and as transformers, vLLM and SGLang load it.

import { blockSummaries, timesBlockScales } from "../engine/computed.ts";
import { RestitchError } from "../errors.ts";
import { CONFIG_FILE, readConfig, withConfigDtype } from "../models/model-files.ts";
import { modelWeights } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { weightAt } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { JsonObject } from "../storage/json.ts";
import { isShape, type Shape } from "../tensor/box.ts";
import { select, stack } from "../tensor/compose.ts";
import { isNarrowFloat } from "../tensor/dtype.ts";
import { cast, type Tensor } from "../tensor/tensor.ts";
import { withEditedConfig, withoutKey, withTopKeys } from "./config-text.ts";
import { quantizationOf } from "./dequantize.ts";
import { chooseLayers } from "./quantize-layers.ts";

const { fround } = Math;
const FLOAT8_MAX = 448;
const DEFAULTS = { quant_method: "fp8", fmt: "e4m3", activation_scheme: "dynamic", weight_block_size: [128, 128] };

interface Scheme {
  /** Without one, each matrix has a single scale. */
  readonly block: Shape | undefined;
  /** Whether scales are powers of two, stored as their exponent. */
  readonly isExponent: boolean;
  readonly file: string;
}

/** Quantizes a model that has its published names. `original` is the model before any dequantizing. */
export async function quantize(
  snapshot: Snapshot,
  format: string,
  original: Snapshot,
  report: Report,
): Promise<Snapshot> {
  if (format !== "fp8")
    throw new RestitchError("invalid", `weights cannot be quantized to ${format}`, {
      hint: `Pass ${option("quantize", "fp8")}`,
    });
  const file = snapshot.origin;
  const config = await readConfig(snapshot.sideFiles);
  if (!config) {
    const reason = `it has no ${CONFIG_FILE}, in which a float8 model must say how it is quantized`;
    throw new RestitchError("not-found", reason, { file, hint: `Pass ${option("config")}` });
  }
  const earlier = quantizationOf(await readConfig(original.sideFiles));
  const stated = earlier.quant_method === "fp8" ? earlier : quantizationOf(config);
  const settings: JsonObject = { ...DEFAULTS, ...stated };
  const scheme = schemeOf(settings, file);
  const weights = modelWeights(snapshot, report);
  const narrow = [...weights.values()].find(({ value }) => isNarrowFloat(value.dtype));
  if (narrow && !stated.quant_method) {
    const details = { file, tensor: narrow.name, hint: `Add ${option("dequantize")}` };
    throw new RestitchError("invalid", `it is ${narrow.value.dtype} already, and the config does not say how`, details);
  }
  const listKey =
    settings.modules_to_not_convert == null && settings.ignored_layers ? "ignored_layers" : "modules_to_not_convert";
  const { chosen, spared } = chooseLayers(weights, config, settings[listKey], scheme.block, file, report);
  if (chosen.size === 0 && !narrow) {
    const reason = `it has no linear layer to quantize in blocks of ${JSON.stringify(settings.weight_block_size)}`;
    const hint = "The config's quantization_config can give another weight_block_size";
    throw new RestitchError("invalid", reason, { file, hint });
  }

  const entries = [...weights].flatMap(([name, { value }]) => {
    if (!chosen.has(name)) return [weightAt(name, value)];
    const [values, scales] = quantized(name, value, scheme);
    return [weightAt(name, values), weightAt(`${name}_scale_inv`, scales)];
  });
  // Once there are float32 scales among them, the weights no longer show the model's dtype.
  const [dtype, other] = new Set(Array.from(chosen, (name) => weights.get(name)?.value.dtype));
  return withEditedConfig({ ...snapshot, entries, tree: undefined }, (text) => {
    const plain = withoutKey(dtype && !other ? withConfigDtype(text, dtype) : text, "quantization_config");
    return withTopKeys(plain, { quantization_config: { ...settings, [listKey]: spared } });
  });
}

function schemeOf(settings: JsonObject, file: string): Scheme {
  const { weight_block_size: block, scale_fmt: scaleFormat } = settings;
  const isSupported = {
    quant_method: settings.quant_method === "fp8",
    fmt: /^(float8_)?e4m3(fn)?$/.test(String(settings.fmt)),
    // Static scales for activations come from running the model.
    activation_scheme: settings.activation_scheme === "dynamic",
    weight_block_size: block === null || (isShape(block) && block.length === 2 && !block.includes(0)),
    scale_fmt: scaleFormat == null || scaleFormat === "float" || scaleFormat === "ue8m0",
    modules_to_convert: !(Array.isArray(settings.modules_to_convert) && settings.modules_to_convert.length > 0),
  };
  const [key] = Object.entries(isSupported).find(([, holds]) => !holds) ?? [];
  if (key === undefined)
    return { block: isShape(block) ? block : undefined, isExponent: scaleFormat === "ue8m0", file };
  const reason = `its quantization_config has ${key} = ${JSON.stringify(settings[key])}, which cannot be written`;
  const hint = `Give ${option("config")} a config without it. If the weights are quantized, add ${option("dequantize")}`;
  throw new RestitchError("unsupported", reason, { file, hint });
}

/** A matrix, or a stack of them, as float8 values and what to multiply each block of them by. */
function quantized(name: string, weight: Tensor, scheme: Scheme): [values: Tensor, scales: Tensor] {
  if (weight.shape.length > 2) {
    const experts = Array.from({ length: weight.shape[0] }, (_, at) => quantized(name, select(weight, 0, at), scheme));
    return [stack(experts.map(([values]) => values)), stack(experts.map(([, scales]) => scales))];
  }
  const { block = weight.shape, isExponent, file } = scheme;
  const write = (greatest: number, view: DataView, factorAt: number, scaleAt: number): void => {
    if (!Number.isFinite(greatest))
      throw new RestitchError("invalid", `it holds ${greatest}, and cannot be quantized`, { file, tensor: name });
    // torch divides a number by a tensor in these two steps. A block too small for that becomes zeros.
    const quotient = fround(fround(1 / greatest) * FLOAT8_MAX);
    const factor = Number.isFinite(quotient) ? quotient : 1;
    const exponent = Math.ceil(fround(Math.log2(Math.max(fround(1 / factor), 2 ** -126))));
    view.setFloat32(factorAt, isExponent ? 2 ** -exponent : factor, true);
    if (isExponent) view.setUint8(scaleAt, exponent + 127);
    else view.setFloat32(scaleAt, 1 / factor, true);
  };
  const dtypes = ["float32", isExponent ? "float8_e8m0fnu" : "float32"] as const;
  const [factors, scales] = blockSummaries(name, weight, { statistic: "greatest-magnitude", block }, dtypes, write);
  return [cast(timesBlockScales(name, weight, factors, block), "float8_e4m3fn"), scales];
}
