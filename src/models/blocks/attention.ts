import { tuple } from "../../encodings/pickle/values.ts";
import { eachLayer } from "../architecture.ts";
import type { Fields } from "../fields.ts";
import { type Block, normShapes, readFrequency, weightShapes, writeFrequency } from "./block.ts";
import { columnParallel, norm, ROWS, rowParallel } from "./module.ts";

export interface Attention {
  readonly heads: number;
  readonly keyValueHeads: number;
  readonly headSize: number;
  /** Whether each head's queries and keys are normalised. */
  readonly qkNorm: boolean;
  readonly window?: Window;
}

export interface Window {
  /** How many tokens a token attends to, itself included. */
  readonly size: number;
  /** For each layer, whether it has the window. */
  readonly layers: readonly boolean[];
}

export function slidingWindow(size: number | undefined, layers: readonly boolean[]): Window | undefined {
  return size !== undefined && layers.includes(true) ? { size, layers } : undefined;
}

const [QKV, PROJECTION] = ["self_attention.linear_qkv", "self_attention.linear_proj"];

export const attention: Block<Attention> = {
  name: "attention",
  modules: [
    norm("input_layernorm", QKV),
    {
      name: "self_attention.core_attention",
      parameters: { softmax_offset: { cut: ROWS } },
      extraState: "te",
      accompanies: PROJECTION,
    },
    rowParallel(PROJECTION),
    { ...columnParallel(QKV), storesNormsFused: true },
    norm("self_attention.q_layernorm"),
    norm("self_attention.k_layernorm"),
  ],
  readArgs(args, layers) {
    const heads = args.size("num_attention_heads");
    return {
      heads,
      keyValueHeads: args.flag("group_query_attention") ? args.size("num_query_groups", heads) : heads,
      headSize: args.size("kv_channels", Math.floor(args.size("hidden_size") / heads)),
      qkNorm: args.flag("qk_layernorm"),
      window: readWindow(args, layers),
      layers: eachLayer(layers),
    };
  },
  writeArgs: ({ heads, keyValueHeads, headSize, qkNorm, window }) => ({
    num_attention_heads: heads,
    group_query_attention: keyValueHeads !== heads,
    num_query_groups: keyValueHeads,
    kv_channels: headSize,
    qk_layernorm: qkNorm,
    window_size: window ? tuple(window.size - 1, 0) : null,
    window_attn_skip_freq: writeFrequency(window?.layers) ?? null,
  }),
  flags: ({ qkNorm, window }) => [
    qkNorm && "--qk-layernorm",
    window && `--window-size ${window.size - 1},0`,
    window?.layers.includes(false) && `--window-attn-skip-freq [${writeFrequency(window.layers)}]`,
  ],
  shapes: ({ heads, keyValueHeads, headSize, qkNorm }, model) => ({
    ...normShapes("input_layernorm", model),
    ...weightShapes(QKV, [(heads + 2 * keyValueHeads) * headSize, model.hiddenSize], model.bias !== "none"),
    ...weightShapes(PROJECTION, [model.hiddenSize, heads * headSize], model.bias === "all"),
    ...(qkNorm && normShapes("self_attention.q_layernorm", model, headSize)),
    ...(qkNorm && normShapes("self_attention.k_layernorm", model, headSize)),
  }),
};

function readWindow(args: Fields, layers: number): Window | undefined {
  const [before, after] = args.list("window_size", 2) ?? [-1, 0];
  if (after !== 0 || !Number.isInteger(before)) args.reject("window_size");
  const slides = readFrequency(args, "window_attn_skip_freq", layers, (layer, period) => (layer + 1) % period !== 0);
  return slidingWindow(Number(before) < 0 ? undefined : Number(before) + 1, slides);
}
