import { tuple } from "../../encodings/pickle/values.ts";
import { eachLayer } from "../architecture.ts";
import type { Fields } from "../fields.ts";
import { type Block, normShapes, readFrequency, weightShapes, writeFrequency } from "./block.ts";
import { columnParallel, type Module, norm, ROWS, rowParallel } from "./module.ts";

export interface Attention {
  readonly heads: number;
  readonly keyValueHeads: number;
  readonly headSize: number;
  /** Whether each head's queries and keys are normalised. */
  readonly qkNorm: boolean;
  /** Whether those norms span all heads at once. */
  readonly wideQkNorm?: boolean;
  /** Whether each head has a learned score that takes part in its softmax. */
  readonly sinks?: boolean;
  /** Whether a sigmoid gate, projected beside the queries, scales its output. */
  readonly gated?: boolean;
  readonly window?: SlidingWindow;
}

export interface SlidingWindow {
  /** How many tokens a token attends to, itself included. */
  readonly size: number;
  /** For each layer, whether it has the window. */
  readonly layers: readonly boolean[];
}

export function slidingWindow(size: number | undefined, layers: readonly boolean[]): SlidingWindow | undefined {
  return size !== undefined && layers.includes(true) ? { size, layers } : undefined;
}

const QKV = "self_attention.linear_qkv";
export const PROJECTION = "self_attention.linear_proj";
export const CORE_ATTENTION: Module = {
  name: "self_attention.core_attention",
  parameters: { softmax_offset: { cut: ROWS } },
  extraState: "te",
  accompanies: PROJECTION,
};

export const attention: Block<Attention> = {
  name: "attention",
  symbol: "*",
  modules: [
    norm("input_layernorm", QKV),
    CORE_ATTENTION,
    rowParallel(PROJECTION),
    norm(`${PROJECTION}.post_layernorm`),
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
      sinks: args.choice("softmax_type", { vanilla: false, learnable: true }, "vanilla"),
      gated: args.flag("attention_output_gate"),
      window: readWindow(args, layers),
      layers: eachLayer(layers),
    };
  },
  writeArgs: ({ heads, keyValueHeads, headSize, qkNorm, sinks, gated, window }) => ({
    num_attention_heads: heads,
    group_query_attention: keyValueHeads !== heads,
    num_query_groups: keyValueHeads,
    kv_channels: headSize,
    qk_layernorm: qkNorm,
    ...(sinks && { softmax_type: "learnable" }),
    ...(gated && { attention_output_gate: true }),
    window_size: window ? tuple(window.size - 1, 0) : null,
    window_attn_skip_freq: writeFrequency(window?.layers) ?? null,
  }),
  flags: ({ qkNorm, sinks, gated, window }) => [
    qkNorm && "--qk-layernorm",
    sinks && "--softmax-type learnable",
    gated && "--attention-output-gate",
    window && `--window-size ${window.size - 1},0`,
    window?.layers.includes(false) && `--window-attn-skip-freq [${writeFrequency(window.layers)}]`,
  ],
  shapes({ heads, keyValueHeads, headSize, qkNorm, wideQkNorm, sinks, gated }, model) {
    const projected = (gated ? 2 * heads : heads) + 2 * keyValueHeads;
    return {
      ...normShapes("input_layernorm", model),
      ...(sinks && { [`${CORE_ATTENTION.name}.softmax_offset`]: [heads] }),
      ...weightShapes(QKV, [projected * headSize, model.hiddenSize], model.bias !== "none"),
      ...weightShapes(PROJECTION, [model.hiddenSize, heads * headSize], model.bias === "all"),
      ...(model.sandwichNorms && normShapes(`${PROJECTION}.post_layernorm`, model)),
      ...(qkNorm && normShapes("self_attention.q_layernorm", model, headSize * (wideQkNorm ? heads : 1))),
      ...(qkNorm && normShapes("self_attention.k_layernorm", model, headSize * (wideQkNorm ? keyValueHeads : 1))),
    };
  },
};

function readWindow(args: Fields, layers: number): SlidingWindow | undefined {
  const [before, after] = args.list("window_size", 2) ?? [-1, 0];
  if (after !== 0 || !Number.isInteger(before)) args.reject("window_size");
  const slides = readFrequency(args, "window_attn_skip_freq", layers, (layer, period) => (layer + 1) % period !== 0);
  return slidingWindow(Number(before) < 0 ? undefined : Number(before) + 1, slides);
}
