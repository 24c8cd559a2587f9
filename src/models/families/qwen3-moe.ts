import type { Family } from "../family.ts";
import { attentionOf, decoder, readDecoder, withAttention, withWindow, writeDecoder } from "./decoder.ts";
import { expertRules } from "./experts.ts";
import { withQwenExperts, writeQwenExperts } from "./qwen-moe.ts";
import { qwen2 } from "./qwen2.ts";
import { torchtitanRules } from "./torchtitan.ts";

export const qwen3Moe: Family = {
  ...decoder,
  modelType: "qwen3_moe",
  className: "Qwen3MoeForCausalLM",
  defaults: {
    ...qwen2.defaults,
    num_key_value_heads: 4,
    num_experts: 128,
    num_experts_per_tok: 8,
    moe_intermediate_size: 768,
  },
  readConfig(config) {
    const model = withAttention(readDecoder(config), { qkNorm: true });
    config.expect({ attention_bias: false, dual_chunk_attention_config: undefined });
    return withQwenExperts(config.flag("use_sliding_window") ? withWindow(model, config) : model, config);
  },
  writeConfig(model) {
    const { window } = attentionOf(model);
    return {
      ...writeDecoder(model),
      attention_bias: false,
      use_sliding_window: window !== undefined,
      sliding_window: window?.size ?? null,
      ...writeQwenExperts(model),
    };
  },
  rules: { ...expertRules(), torchtitan: torchtitanRules },
};
