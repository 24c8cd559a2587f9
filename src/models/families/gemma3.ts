import { slidingWindow } from "../blocks/attention.ts";
import { type Family, renames } from "../family.ts";
import {
  attentionRules,
  decoder,
  HF,
  layersOf,
  MEGATRON,
  MLP,
  mlpRules,
  outerRules,
  readDecoder,
  readLayerTypes,
  withAttention,
  writeDecoder,
} from "./decoder.ts";

export const gemma3Text: Family = {
  ...decoder,
  modelType: "gemma3_text",
  className: "Gemma3ForCausalLM",
  defaults: {
    vocab_size: 262208,
    num_attention_heads: 8,
    num_key_value_heads: 4,
    head_dim: 256,
    max_position_embeddings: 131072,
    rms_norm_eps: 1e-6,
    tie_word_embeddings: true,
    sliding_window: 4096,
  },
  readConfig(config) {
    config.expect({ hidden_activation: "gelu_pytorch_tanh", attention_bias: false });
    config.expect({ attn_logit_softcapping: undefined, final_logit_softcapping: undefined });
    const full = config.inner("rope_parameters").inner("full_attention");
    const model = readDecoder(config, { base: full.number("rope_theta", config.number("rope_theta", 1e6)) });
    const slides = (layer: number): boolean => (layer + 1) % config.size("sliding_window_pattern", 6) !== 0;
    const layers = readLayerTypes(config, layersOf(model), "sliding_attention", slides);
    return withAttention(
      { ...model, activation: "geglu", zeroCenteredNorms: true, sandwichNorms: true },
      { qkNorm: true, window: slidingWindow(config.optionalSize("sliding_window"), layers) },
    );
  },
  writeConfig: writeDecoder,
  suits: () => false,
  bridgeOnly: {
    modules: "Gemma's GeGLU, sandwich norms, scaled embedding and second rotary base",
    traits: /^(activation|sandwichNorms|rope\.scaling)/,
  },
  rules: {
    megatron: (model) => [
      ...outerRules(),
      ...attentionRules(model),
      ...mlpRules(`${HF}.mlp`, `${MEGATRON}.mlp`, MLP),
      ...renames({
        [`${HF}.input_layernorm.weight`]: `${MEGATRON}.input_layernorm.weight`,
        [`${HF}.post_attention_layernorm.weight`]: `${MEGATRON}.self_attention.linear_proj.post_layernorm.weight`,
        [`${HF}.pre_feedforward_layernorm.weight`]: `${MEGATRON}.pre_mlp_layernorm.weight`,
        [`${HF}.post_feedforward_layernorm.weight`]: `${MEGATRON}.mlp.linear_fc2.post_layernorm.weight`,
      }),
    ],
  },
};
