import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { latentAttention } from "../blocks/latent-attention.ts";
import type { Family } from "../family.ts";
import { attentionOf, readDecoder, withAttention, writeDecoder } from "./decoder.ts";
import { deepseekMoe, withDeepseekLayers, writeDeepseekLayers } from "./deepseek-moe.ts";
import { ropeFields } from "./rope.ts";
import { torchtitanRules } from "./torchtitan.ts";

/** transformers' norms of the latents have it whatever the config says, and Megatron's have the model's. */
const LATENT_EPSILON = 1e-6;

export const deepseekV3: Family = {
  ...deepseekMoe,
  modelType: "deepseek_v3",
  className: "DeepseekV3ForCausalLM",
  publishedCode: "modeling_deepseek",
  defaults: {
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-6,
    q_lora_rank: 1536,
    moe_intermediate_size: 2048,
    n_routed_experts: 256,
    n_shared_experts: 1,
    num_experts_per_tok: 8,
    n_group: 8,
    topk_group: 4,
    routed_scaling_factor: 2.5,
    norm_topk_prob: true,
    first_k_dense_replace: 3,
  },
  readConfig(config) {
    const model = readDecoder(config);
    const [{ heads }, scaling] = [attentionOf(model), model.rope?.scaling];
    config.expect({ attention_bias: false, rope_interleave: true, num_key_value_heads: heads });
    const lacked = scaling?.type === "yarn" ? !scaling.truncate && "truncate" : scaling && "factor";
    if (lacked) ropeFields(config).reject(lacked, "which latent attention lacks in Megatron");
    const valueSize = config.size("v_head_dim", 128);
    const latent = withBlock(withAttention(model, { headSize: valueSize }), latentAttention, {
      heads,
      queryRank: config.optionalSize("q_lora_rank"),
      keyValueRank: config.size("kv_lora_rank", 512),
      plainSize: config.size("qk_nope_head_dim", 128),
      rotarySize: config.size("qk_rope_head_dim", 64),
      valueSize,
    });
    return withDeepseekLayers(latent, config);
  },
  writeConfig(model) {
    const latent = settingsOf(model, latentAttention);
    return {
      ...writeDecoder(model),
      num_key_value_heads: latent?.heads,
      head_dim: undefined,
      q_lora_rank: latent?.queryRank ?? null,
      kv_lora_rank: latent?.keyValueRank,
      qk_nope_head_dim: latent?.plainSize,
      qk_rope_head_dim: latent?.rotarySize,
      v_head_dim: latent?.valueSize,
      ...writeDeepseekLayers(model),
    };
  },
  rules: { ...deepseekMoe.rules, torchtitan: torchtitanRules },
  suits: (model) => hasBlock(model, latentAttention),
  inexact: ({ normEpsilon }) =>
    normEpsilon !== LATENT_EPSILON &&
    `latent attention's own norms have an epsilon of ${normEpsilon} in Megatron, and ${LATENT_EPSILON} in transformers`,
};

export const kimiK2: Family = { ...deepseekV3, modelType: "kimi_k2", suits: () => false };
