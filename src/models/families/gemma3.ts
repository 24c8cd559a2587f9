import { type Family, moduleRenames } from "../family.ts";
import {
  attentionRules,
  decoder,
  HF,
  MEGATRON,
  mlpRules,
  outerRules,
  readDecoder,
  readLayerTypes,
  withAttention,
  withWindow,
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
    const layers = readLayerTypes(model, config, "sliding_attention", slides);
    const gemma = { ...model, activation: "geglu", zeroCenteredNorms: true, sandwichNorms: true } as const;
    return withWindow(withAttention(gemma, { qkNorm: true }), config, layers);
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
      ...mlpRules(`${HF}.mlp`, `${MEGATRON}.mlp`),
      ...moduleRenames(HF, MEGATRON, {
        input_layernorm: "input_layernorm",
        post_attention_layernorm: "self_attention.linear_proj.post_layernorm",
        pre_feedforward_layernorm: "pre_mlp_layernorm",
        post_feedforward_layernorm: "mlp.linear_fc2.post_layernorm",
      }),
    ],
  },
};
