import { eachLayer, slidingWindow } from "../architecture.ts";
import type { Family } from "../family.ts";
import { decoder, decoderRules, readDecoder, writeDecoder } from "./decoder.ts";

const [FULL, SLIDING] = ["full_attention", "sliding_attention"];

export const qwen2: Family = {
  ...decoder,
  modelType: "qwen2",
  className: "Qwen2ForCausalLM",
  defaults: { num_key_value_heads: 32, max_position_embeddings: 32768, rms_norm_eps: 1e-6, sliding_window: 4096 },
  readConfig(config) {
    const model = readDecoder(config);
    const size = config.flag("use_sliding_window") ? config.optionalSize("sliding_window") : undefined;
    const types = config.list("layer_types", model.layers);
    if (types?.some((type) => type !== FULL && (type !== SLIDING || size === undefined))) config.reject("layer_types");
    config.expect({ dual_chunk_attention_config: undefined });
    const slides = (layer: number): boolean =>
      types ? types[layer] === SLIDING : layer >= config.number("max_window_layers", 28);
    return { ...model, bias: "qkv", window: slidingWindow(size, eachLayer(model.layers, slides)) };
  },
  writeConfig: (model) => ({
    ...writeDecoder(model),
    use_sliding_window: model.window !== undefined,
    sliding_window: model.window?.size ?? null,
    max_window_layers: model.window?.layers.indexOf(true) ?? model.layers,
    layer_types: model.window?.layers.map((slides) => (slides ? SLIDING : FULL)),
  }),
  rules: { megatron: decoderRules },
};
