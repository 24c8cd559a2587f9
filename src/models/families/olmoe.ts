import type { Family } from "../family.ts";
import { decoder, readDecoder, withAttention, writeDecoder } from "./decoder.ts";
import { expertRules, withExpertsForMlp } from "./experts.ts";

export const olmoe: Family = {
  ...decoder,
  modelType: "olmoe",
  className: "OlmoeForCausalLM",
  defaults: { max_position_embeddings: 4096, rms_norm_eps: 1e-5 },
  readConfig(config) {
    config.expect({ attention_bias: false, clip_qkv: undefined, sliding_window: undefined });
    const model = withAttention(readDecoder(config), { qkNorm: true, wideQkNorm: true });
    return withExpertsForMlp(model, {
      count: config.size("num_local_experts", config.size("num_experts", 64)),
      perToken: config.size("num_experts_per_tok", 8),
      normalized: config.flag("norm_topk_prob"),
    });
  },
  writeConfig: writeDecoder,
  suits: () => false,
  bridgeOnly: { modules: "OLMoE's query and key norms, which span all heads", traits: /^attention\.wideQkNorm/ },
  rules: expertRules(),
};
