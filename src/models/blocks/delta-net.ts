// Gated DeltaNet, the linear attention of Qwen3-Next.
import { attention } from "./attention.ts";
import { asFlags, type Block, normShapes, readFrequency, weightShapes } from "./block.ts";
import { type CutContext, columnParallel, type ModuleParameter, norm, ROWS, rowParallel } from "./module.ts";

export interface DeltaNet {
  readonly keyHeads: number;
  readonly valueHeads: number;
  readonly keySize: number;
  readonly valueSize: number;
  /** The width of its convolution. */
  readonly kernel: number;
}

const [INPUT, CONVOLUTION, NORM, OUTPUT] = ["in_proj", "conv1d", "out_norm", "out_proj"].map(
  (module) => `self_attention.${module}`,
);
const SECTIONS = ["query", "key", "value", "z", "beta", "alpha"];

/** A parameter that has the first `count` sections. */
function sectioned(count: number): ModuleParameter {
  const cut = ({ shapeOf }: CutContext) => {
    const [mixed, heads] = ["conv1d.weight", "A_log"].map((name) => shapeOf(name)?.[0]);
    const values = shapeOf("out_proj.weight")?.[1];
    if (!mixed || !values || !heads) return undefined;
    const keys = (mixed - values) / 2;
    return { axis: 0, parts: [keys, keys, values, values, heads, heads].slice(0, count) };
  };
  return { cut, sections: SECTIONS.slice(0, count), dividedBy: "linear_num_key_heads" };
}

export const deltaNet: Block<DeltaNet> = {
  name: "deltaNet",
  replaces: attention.name,
  modules: [
    norm("input_layernorm", INPUT),
    { name: "self_attention", parameters: { dt_bias: { cut: ROWS }, A_log: { cut: ROWS } } },
    columnParallel(INPUT, sectioned(6)),
    { name: CONVOLUTION, parameters: { weight: sectioned(3), bias: sectioned(3) } },
    norm(NORM),
    rowParallel(OUTPUT),
  ],
  readArgs(args, layers) {
    const variant = "experimental_attention_variant";
    if (!args.choice(variant, { none: false, gated_delta_net: true, gdn: true }, "none")) return undefined;
    return {
      keyHeads: args.size("linear_num_key_heads", 16),
      valueHeads: args.size("linear_num_value_heads", 32),
      keySize: args.size("linear_key_head_dim", 128),
      valueSize: args.size("linear_value_head_dim", 128),
      kernel: args.size("linear_conv_kernel_dim", 4),
      layers: readFrequency(args, "linear_attention_freq", layers, (layer, period) => (layer + 1) % period !== 0),
    };
  },
  writeArgs: (settings) => ({
    experimental_attention_variant: "gated_delta_net",
    linear_attention_freq: settings.layers.map(Number),
    ...deltaNetSizes(settings),
  }),
  flags: (settings) => [
    `--experimental-attention-variant gated_delta_net --linear-attention-freq [${settings.layers.map(Number)}]`,
    ...asFlags(deltaNetSizes(settings)),
  ],
  shapes({ keyHeads, valueHeads, keySize, valueSize, kernel }, model) {
    const [keys, values] = [keyHeads * keySize, valueHeads * valueSize];
    return {
      ...normShapes("input_layernorm", model),
      "self_attention.dt_bias": [valueHeads],
      "self_attention.A_log": [valueHeads],
      ...weightShapes(INPUT, [2 * (keys + values + valueHeads), model.hiddenSize]),
      ...weightShapes(CONVOLUTION, [2 * keys + values, 1, kernel]),
      ...normShapes(NORM, model, valueSize),
      ...weightShapes(OUTPUT, [model.hiddenSize, values]),
    };
  },
};

/** Megatron's args and transformers' configs name them alike. */
export function deltaNetSizes(settings: DeltaNet): Record<string, number> {
  return {
    linear_num_key_heads: settings.keyHeads,
    linear_num_value_heads: settings.valueHeads,
    linear_key_head_dim: settings.keySize,
    linear_value_head_dim: settings.valueSize,
    linear_conv_kernel_dim: settings.kernel,
  };
}
