import { eachLayer } from "../architecture.ts";
import { slidingWindow } from "../blocks/attention.ts";
import type { Family } from "../family.ts";
import { attentionOf, decoder, decoderRules, layersOf, readDecoder, withAttention, writeDecoder } from "./decoder.ts";

const [FULL, SLIDING] = ["full_attention", "sliding_attention"];

export const qwen2: Family = {
  ...decoder,
  modelType: "qwen2",
  className: "Qwen2ForCausalLM",
  defaults: { num_key_value_heads: 32, max_position_embeddings: 32768, rms_norm_eps: 1e-6, sliding_window: 4096 },
  readConfig(config) {
    const model = readDecoder(config);
    const size = config.flag("use_sliding_window") ? config.optionalSize("sliding_window") : undefined;
    const types = config.list("layer_types", layersOf(model));
    if (types?.some((type) => type !== FULL && (type !== SLIDING || size === undefined))) config.reject("layer_types");
    config.expect({ dual_chunk_attention_config: undefined });
    const slides = (layer: number): boolean =>
      types ? types[layer] === SLIDING : layer >= config.number("max_window_layers", 28);
    return withAttention(
      { ...model, bias: "qkv" },
      { window: slidingWindow(size, eachLayer(layersOf(model), slides)) },
    );
  },
  writeConfig(model) {
    const { window } = attentionOf(model);
    return {
      ...writeDecoder(model),
      use_sliding_window: window !== undefined,
      sliding_window: window?.size ?? null,
      max_window_layers: window?.layers.indexOf(true) ?? layersOf(model),
      layer_types: window?.layers.map((slides) => (slides ? SLIDING : FULL)),
    };
  },
  rules: { megatron: decoderRules },
};
