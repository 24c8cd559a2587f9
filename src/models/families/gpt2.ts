import { float } from "../../encodings/pickle/values.ts";
import { type Family, HEAD, renames } from "../family.ts";
import { attentionOf, denseLayers, layersOf, MEGATRON, mlpOf } from "./decoder.ts";

const LAYER = "transformer.h.{n}";
const QKV = ["q", "k", "v"].map((part) => `${LAYER}.attn.c_attn.{kind}.${part}`);
const ACTIVATIONS = {
  gelu_new: "tanh-gelu",
  gelu_fast: "tanh-gelu",
  gelu_pytorch_tanh: "tanh-gelu",
  gelu: "gelu",
} as const;

export const gpt2: Family = {
  modelType: "gpt2",
  className: "GPT2LMHeadModel",
  defaults: { tie_word_embeddings: true },
  embedding: "transformer.wte.weight",
  normalize: [
    { rename: "{wte,wpe,h,ln_f}.*", to: "transformer.{wte,wpe,h,ln_f}.*" },
    { drop: `${LAYER}.attn.{bias,masked_bias}` },
  ],
  readConfig(config) {
    const [hiddenSize, heads] = [config.size("n_embd", 768), config.size("n_head", 12)];
    config.expect({
      scale_attn_weights: true,
      scale_attn_by_inverse_layer_idx: false,
      add_cross_attention: false,
      is_causal: true,
    });
    // transformers takes these as other spellings, which override the fields read here.
    config.expect({ hidden_size: hiddenSize, num_attention_heads: heads });
    const attention = { heads, keyValueHeads: heads, headSize: Math.floor(hiddenSize / heads), qkNorm: false };
    return {
      hiddenSize,
      vocabulary: config.size("vocab_size", 50257),
      maxPositions: config.size("n_positions", 1024),
      tied: config.flag("tie_word_embeddings"),
      norm: "layer",
      normEpsilon: config.number("layer_norm_epsilon", 1e-5),
      activation: config.choice("activation_function", ACTIVATIONS, "gelu_new"),
      bias: "all",
      stacks: denseLayers(config.size("n_layer", 12), attention, config.size("n_inner", 4 * hiddenSize)),
    };
  },
  writeConfig: (model) => ({
    n_layer: layersOf(model),
    n_embd: model.hiddenSize,
    n_head: attentionOf(model).heads,
    n_inner: mlpOf(model).ffnSize,
    n_positions: model.maxPositions,
    vocab_size: model.vocabulary,
    tie_word_embeddings: model.tied,
    layer_norm_epsilon: float(model.normEpsilon),
    activation_function: model.activation === "gelu" ? "gelu" : "gelu_new",
  }),
  readDropout: (config) => ({ attention: config.number("attn_pdrop", 0.1), hidden: config.number("resid_pdrop", 0.1) }),
  suits: (model) => model.hiddenSize % attentionOf(model).heads === 0,
  rules: {
    megatron: (model) => [
      // Conv1D keeps its weights as [in, out].
      { transpose: `${LAYER}.{attn,mlp}.{module}.weight` },
      { split: `${LAYER}.attn.c_attn.{kind}`, to: QKV },
      {
        concat: QKV,
        to: `${MEGATRON}.self_attention.linear_qkv.{kind}`,
        sizes: [1, 1, 1],
        groups: attentionOf(model).heads,
      },
      { rename: HEAD, to: "output_layer.weight", optional: true },
      ...renames({
        "transformer.wte.weight": "embedding.word_embeddings.weight",
        "transformer.wpe.weight": "embedding.position_embeddings.weight",
        "transformer.ln_f.{kind}": "decoder.final_layernorm.{kind}",
        [`${LAYER}.ln_1.{kind}`]: `${MEGATRON}.input_layernorm.{kind}`,
        [`${LAYER}.ln_2.{kind}`]: `${MEGATRON}.pre_mlp_layernorm.{kind}`,
        [`${LAYER}.attn.c_proj.{kind}`]: `${MEGATRON}.self_attention.linear_proj.{kind}`,
        [`${LAYER}.mlp.c_fc.{kind}`]: `${MEGATRON}.mlp.linear_fc1.{kind}`,
        [`${LAYER}.mlp.c_proj.{kind}`]: `${MEGATRON}.mlp.linear_fc2.{kind}`,
      }),
    ],
  },
};
