import type { Architecture } from "../architecture.ts";
import type { Family } from "../family.ts";
import type { Fields } from "../fields.ts";
import {
  attentionOf,
  decoder,
  decoderRules,
  layersOf,
  readDecoder,
  readLayerTypes,
  withWindow,
  writeDecoder,
  writeLayerTypes,
} from "./decoder.ts";

const SLIDING = "sliding_attention";

/** `slides` tells the layers that have the window, where the config does not list them. */
export function withQwenWindow(model: Architecture, config: Fields, slides: (layer: number) => boolean): Architecture {
  const size = config.flag("use_sliding_window") ? config.optionalSize("sliding_window") : undefined;
  const layers = readLayerTypes(model, config, SLIDING, (layer) => size !== undefined && slides(layer));
  if (size === undefined && layers.includes(true)) config.reject("layer_types");
  config.expect({ dual_chunk_attention_config: undefined });
  return size === undefined ? model : withWindow(model, config, layers);
}

export const qwen2: Family = {
  ...decoder,
  modelType: "qwen2",
  className: "Qwen2ForCausalLM",
  defaults: { num_key_value_heads: 32, max_position_embeddings: 32768, rms_norm_eps: 1e-6, sliding_window: 4096 },
  readConfig(config) {
    const slides = (layer: number): boolean => layer >= config.number("max_window_layers", 28);
    return withQwenWindow({ ...readDecoder(config), bias: "qkv" }, config, slides);
  },
  writeConfig(model) {
    const { window } = attentionOf(model);
    return {
      ...writeDecoder(model),
      use_sliding_window: window !== undefined,
      sliding_window: window?.size ?? null,
      max_window_layers: window?.layers.indexOf(true) ?? layersOf(model),
      layer_types: window && writeLayerTypes(model, SLIDING, window.layers),
    };
  },
  rules: { megatron: decoderRules },
};
