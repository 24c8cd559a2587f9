// Tiny configs of the families with latent attention, shared experts, delta nets or Mamba.
export const VOCABULARY = 101;
const SIZES = {
  num_hidden_layers: 2,
  hidden_size: 16,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  intermediate_size: 20,
  vocab_size: VOCABULARY,
  max_position_embeddings: 16,
  pad_token_id: null,
};
const ROPE = { rope_type: "default", rope_theta: 500 };
export const YARN = { ...ROPE, rope_type: "yarn", factor: 4, original_max_position_embeddings: 4 };
const SIGMOID = { n_routed_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 6, routed_scaling_factor: 2.5 };
const DEEPSEEK = {
  ...SIZES,
  ...SIGMOID,
  n_group: 2,
  topk_group: 1,
  n_shared_experts: 2,
  first_k_dense_replace: 1,
  num_nextn_predict_layers: 1,
};
const QWEN = {
  ...SIZES,
  num_experts: 4,
  num_experts_per_tok: 2,
  moe_intermediate_size: 6,
  shared_expert_intermediate_size: 10,
};
const DELTA_NET = {
  linear_num_key_heads: 2,
  linear_num_value_heads: 4,
  linear_key_head_dim: 4,
  linear_value_head_dim: 6,
};

// biome-ignore format: a table
const FIELDS = {
  deepseek_v3: {
    ...DEEPSEEK, num_key_value_heads: 4, q_lora_rank: 12, kv_lora_rank: 10, qk_nope_head_dim: 6, qk_rope_head_dim: 4, v_head_dim: 8,
    max_position_embeddings: 16384,
    rope_parameters: { ...YARN, rope_theta: 5e4, original_max_position_embeddings: 4096, mscale: 1.5, mscale_all_dim: 0.7 },
  },
  glm4_moe: { ...DEEPSEEK, head_dim: 8, attention_bias: true, use_qk_norm: true, rope_parameters: ROPE },
  qwen2_moe: { ...QWEN, mlp_only_layers: [0] },
  phi3: { ...SIZES, hidden_size: 32, sliding_window: 3, rope_parameters: { ...ROPE, partial_rotary_factor: 0.75 } },
  // Square experts, because they hide a missing transpose from any check of shapes.
  gpt_oss: { ...SIZES, head_dim: 8, intermediate_size: 16, num_local_experts: 4, num_experts_per_tok: 2, sliding_window: 3, rope_parameters: { ...YARN, truncate: false } },
  qwen3_next: { ...QWEN, ...DELTA_NET, head_dim: 8, layer_types: ["linear_attention", "full_attention"] },
  qwen3_5_text: { ...SIZES, ...DELTA_NET, head_dim: 16, layer_types: ["linear_attention", "full_attention"], tie_word_embeddings: true, rope_parameters: { ...ROPE, mrope_section: [1, 1, 0] } },
  qwen3_5_moe_text: { ...QWEN, ...DELTA_NET, head_dim: 8, layer_types: ["linear_attention", "full_attention"] },
  nemotron_h: {
    ...SIZES, ...SIGMOID, num_hidden_layers: 4, hybrid_override_pattern: "M-*E", head_dim: 4, moe_shared_expert_intermediate_size: 10,
    mamba_num_heads: 4, mamba_head_dim: 6, n_groups: 2, ssm_state_size: 3, chunk_size: 4, time_step_min: 1e-9,
  },
  gemma3_text: { ...SIZES, head_dim: 8, query_pre_attn_scalar: 12, sliding_window: 3, layer_types: ["sliding_attention", "full_attention"] },
  olmoe: { ...SIZES, num_key_value_heads: 4, num_experts: 4, num_experts_per_tok: 2 },
  qwen3: { ...SIZES, head_dim: 8, rope_parameters: { ...YARN, beta_fast: 2, beta_slow: 0.1 } },
};

export const CONFIGS = Object.fromEntries(
  Object.entries(FIELDS).map(([model_type, fields]) => [model_type, { model_type, ...fields }]),
);
export const BRIDGE_ONLY = ["gemma3_text", "olmoe"];
/** Their `args` do not tell the family. */
export const NEEDS_CONFIG = [...BRIDGE_ONLY, "qwen3_5_moe_text"];

const TOWER = {
  depth: 3,
  hidden_size: 8,
  num_heads: 2,
  intermediate_size: 10,
  patch_size: 2,
  num_position_embeddings: 9,
};

function multimodal(model_type, text, tower, tie_word_embeddings = false) {
  const rope_parameters = { ...ROPE, mrope_section: [2, 1, 1], ...text.rope_parameters };
  return {
    model_type,
    tie_word_embeddings,
    text_config: { head_dim: 8, ...text, vocab_size: 100, rope_parameters },
    // As published: transformers 5 would save another type for the tower.
    vision_config: { model_type, ...TOWER, out_hidden_size: text.hidden_size, ...tower },
    vision_start_token_id: 97,
    image_token_id: 98,
    vision_end_token_id: 99,
    video_token_id: 96,
  };
}

const DEEP = { deepstack_visual_indexes: [0, 2] };
const MIXERS = {
  ...DELTA_NET,
  head_dim: 32,
  layer_types: ["linear_attention", "full_attention"],
  rope_parameters: { partial_rotary_factor: 0.25 },
};

export const VISION_CONFIGS = {
  qwen3_vl: multimodal("qwen3_vl", { ...SIZES, num_hidden_layers: 4 }, DEEP, true),
  qwen3_vl_moe: multimodal("qwen3_vl_moe", { ...QWEN, num_hidden_layers: 4 }, DEEP),
  qwen3_5: multimodal("qwen3_5", { ...SIZES, ...MIXERS, mtp_num_hidden_layers: 1 }, {}),
  qwen3_5_moe: multimodal("qwen3_5_moe", { ...QWEN, ...MIXERS }, {}),
};
