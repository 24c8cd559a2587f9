import type { Family } from "../family.ts";
import { attentionOf, decoder, decoderRules, readDecoder, withWindow, writeDecoder } from "./decoder.ts";
import { torchtitanLlamaRules } from "./torchtitan.ts";

export const mistral: Family = {
  ...decoder,
  modelType: "mistral",
  className: "MistralForCausalLM",
  defaults: { num_key_value_heads: 8, max_position_embeddings: 131072, rms_norm_eps: 1e-6, sliding_window: 4096 },
  readConfig(config) {
    const model = readDecoder(config);
    config.expect({ layer_types: undefined });
    return withWindow(model, config);
  },
  writeConfig: (model) => ({ ...writeDecoder(model), sliding_window: attentionOf(model).window?.size ?? null }),
  rules: { megatron: decoderRules, torchtitan: torchtitanLlamaRules },
};
