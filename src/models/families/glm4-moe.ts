import { float } from "../../encodings/pickle/values.ts";
import { hasBlock, settingsOf } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import { latentAttention } from "../blocks/latent-attention.ts";
import type { Family } from "../family.ts";
import { attentionOf, readDecoder, withAttention, writeDecoder } from "./decoder.ts";
import { deepseekMoe, withDeepseekLayers, writeDeepseekLayers } from "./deepseek-moe.ts";
import { readRope } from "./rope.ts";

export const glm4Moe: Family = {
  ...deepseekMoe,
  modelType: "glm4_moe",
  className: "Glm4MoeForCausalLM",
  defaults: {
    num_key_value_heads: 8,
    max_position_embeddings: 131072,
    rms_norm_eps: 1e-5,
    partial_rotary_factor: 0.5,
    moe_intermediate_size: 1408,
    n_routed_experts: 128,
    n_shared_experts: 1,
    num_experts_per_tok: 8,
    norm_topk_prob: true,
    first_k_dense_replace: 1,
  },
  readConfig(config) {
    const model = withAttention(readDecoder(config, readRope(config, true)), { qkNorm: config.flag("use_qk_norm") });
    return withDeepseekLayers({ ...model, bias: config.flag("attention_bias") ? "qkv" : "none" }, config);
  },
  writeConfig: (model) => ({
    ...writeDecoder(model),
    partial_rotary_factor: float(model.rope?.fraction ?? 1),
    attention_bias: model.bias === "qkv",
    use_qk_norm: attentionOf(model).qkNorm,
    ...writeDeepseekLayers(model),
  }),
  suits: (model) => settingsOf(model, experts)?.sigmoid === true && !hasBlock(model, latentAttention),
};
