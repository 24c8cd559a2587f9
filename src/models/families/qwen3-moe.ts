import { eachLayer } from "../architecture.ts";
import { slidingWindow } from "../blocks/attention.ts";
import { settingsOf, withBlock } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import type { Family } from "../family.ts";
import { attentionOf, decoder, layersOf, MLP, readDecoder, withAttention, writeDecoder } from "./decoder.ts";
import { expertRules } from "./experts.ts";
import { qwen2 } from "./qwen2.ts";

export const qwen3Moe: Family = {
  ...decoder,
  modelType: "qwen3_moe",
  className: "Qwen3MoeForCausalLM",
  defaults: { ...qwen2.defaults, num_key_value_heads: 4 },
  readConfig(config) {
    const model = readDecoder(config);
    config.expect({ attention_bias: false, dual_chunk_attention_config: undefined });
    const size = config.flag("use_sliding_window") ? config.optionalSize("sliding_window") : undefined;
    const [dense, step] = [config.list("mlp_only_layers"), config.size("decoder_sparse_step", 1)];
    const window = slidingWindow(size, eachLayer(layersOf(model)));
    return withBlock(withAttention(model, { qkNorm: true, window }), experts, {
      count: config.size("num_local_experts", config.size("num_experts", 128)),
      perToken: config.size("num_experts_per_tok", 8),
      ffnSize: config.size("moe_intermediate_size", 768),
      normalized: config.flag("norm_topk_prob"),
      layers: eachLayer(layersOf(model), (layer) => !dense?.includes(layer) && (layer + 1) % step === 0),
    });
  },
  writeConfig(model) {
    const [{ window }, routed] = [attentionOf(model), settingsOf(model, experts)];
    return {
      ...writeDecoder(model),
      attention_bias: false,
      use_sliding_window: window !== undefined,
      sliding_window: window?.size ?? null,
      num_experts: routed?.count,
      num_experts_per_tok: routed?.perToken,
      moe_intermediate_size: routed?.ffnSize,
      norm_topk_prob: routed?.normalized,
      decoder_sparse_step: 1,
      mlp_only_layers: routed?.layers.flatMap((sparse, layer) => (sparse ? [] : [layer])),
    };
  },
  rules: expertRules("mlp", MLP),
};
