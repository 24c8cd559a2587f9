// Which weights become float8. A loader expects float8 in every linear layer that the config does not list, and in
// nothing else, so a matrix that is not surely a linear layer is both spared and listed.

import { RestitchError } from "../errors.ts";
import type { Weights } from "../models/weights.ts";
import type { Report } from "../state/report.ts";
import type { JsonObject } from "../storage/json.ts";
import { formatShape, type Shape } from "../tensor/box.ts";
import { isFloat } from "../tensor/dtype.ts";

const LINEAR =
  /\.\d+\.(.*\.)?(\w*(proj|linear|dense)\w*|(c_)?fc(\d|_in|_out)?|c_attn|w[123]|w[qkvo](_[ab])?|wkv(_[ab])?|W?qkv|[qkvo]|query|key|value|query_key_value)\.weight$/;
const FUSED_EXPERTS = /\.experts\.(gate_up|up|down)_proj$/;
/** Routers, heads, and the layer that joins a multi-token prediction's inputs, which servers keep unquantized. */
const SENSITIVE = /router|(^|[._])heads?\.|\.eh_proj\./;
const EMBEDDING = /(^|\.)(embed_(tokens|positions|in)|\w*embeddings?|wte|wpe|shared)\.weight$/;
/** Their layers are of classes that transformers does not quantize. */
const NO_PLAIN_LINEAR = /^(gpt2|openai-gpt|imagegpt|decision_transformer|falcon)$/;
/** Their fused experts are [in, out] in memory, and transformers' float8 experts are [out, in]. */
const TRANSPOSED_EXPERTS = /^(gpt_oss|llama4)/;

/** The module that a loader quantizes as a whole: a linear layer, or all of a layer's experts. */
function moduleOf(name: string): string {
  return /^.*\.experts(?=\.)/.exec(name)?.[0] ?? name.replace(/\.weight$/, "");
}

/** The weights to quantize, and the config's list of the modules that are spared, with what `listed` lacked. */
export function chooseLayers(
  weights: Weights,
  config: JsonObject,
  listed: unknown,
  block: Shape | undefined,
  file: string,
  report: Report,
): { chosen: Set<string>; spared: string[] } {
  const type = String(config.model_type);
  const spared = Array.isArray(listed) ? listed.map(String) : ["lm_head"];
  const tests = spared.map((pattern) => listTest(pattern, file));
  const isListed = (name: string): boolean =>
    tests.some((test) => test(name.replace(/\.weight$/, "")) || test(moduleOf(name)));
  const candidates: string[] = [];
  const uneven: string[] = [];
  for (const [name, { value }] of weights) {
    const isFused = value.shape.length === 3 && FUSED_EXPERTS.test(name);
    const isMatrix = value.shape.length === 2 && name.endsWith(".weight") && !EMBEDDING.test(name);
    if (!isFloat(value.dtype) || !(isFused || isMatrix) || isListed(name)) continue;
    const isLinear = isFused
      ? !TRANSPOSED_EXPERTS.test(type)
      : LINEAR.test(name) && !SENSITIVE.test(name) && !NO_PLAIN_LINEAR.test(type);
    const isEven =
      value.count > 0 && value.shape.slice(-2).every((length, axis) => length % (block?.[axis] ?? 1) === 0);
    if (isLinear && isEven) candidates.push(name);
    else {
      if (isLinear) uneven.push(name);
      spared.push(moduleOf(name));
      tests.push(listTest(moduleOf(name), file));
    }
  }
  if (block && uneven.length > 0) {
    report.warn(
      `linear layers that blocks of ${formatShape(block)} do not divide stay unquantized: ${uneven.length}, such as ${uneven[0]}`,
    );
  }
  return { chosen: new Set(candidates.filter((name) => !isListed(name))), spared };
}

/** transformers reads an item of the list as a regular expression for a name's start, or as text for its end. */
function listTest(pattern: string, file: string): (module: string) => boolean {
  try {
    const start = new RegExp(`^(?:${pattern})`);
    return (module) => start.test(module) || module.endsWith(pattern);
  } catch (cause) {
    const reason = `its quantization_config spares ${JSON.stringify(pattern)}, which is not a regular expression`;
    throw new RestitchError("invalid", reason, { file, cause });
  }
}
