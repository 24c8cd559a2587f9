import { eachLayer } from "../architecture.ts";
import { slidingWindow } from "../blocks/attention.ts";
import { type Family, renames } from "../family.ts";
import {
  attentionOf,
  attentionRules,
  decoder,
  HF,
  layersOf,
  MEGATRON,
  normRules,
  outerRules,
  readDecoder,
  withAttention,
} from "./decoder.ts";
import { mistral } from "./mistral.ts";
import { readRope, ropeFields } from "./rope.ts";

export const phi3: Family = {
  ...decoder,
  modelType: "phi3",
  className: "Phi3ForCausalLM",
  publishedCode: "modeling_phi3",
  defaults: { max_position_embeddings: 4096, rms_norm_eps: 1e-5 },
  readConfig(config) {
    // Here even `yarn` means LongRoPE.
    ropeFields(config).expect({ rope_type: "default", type: "default" });
    const model = readDecoder(config, readRope(config, true));
    const window = slidingWindow(config.optionalSize("sliding_window"), eachLayer(layersOf(model)));
    return withAttention(model, { window });
  },
  // The default padding token may lie beyond the vocabulary.
  writeConfig: (model) => ({ ...mistral.writeConfig(model), pad_token_id: null }),
  readDropout: (config) => ({
    attention: config.number("attention_dropout", 0),
    hidden: config.number("resid_pdrop", 0),
  }),
  rules: {
    megatron(model) {
      const { heads, keyValueHeads } = attentionOf(model);
      const parts = ["q", "k", "v"].map((part) => `${HF}.self_attn.${part}_proj.weight`);
      return [
        ...outerRules(),
        ...normRules(),
        { split: `${HF}.self_attn.qkv_proj.weight`, to: parts, sizes: [heads, keyValueHeads, keyValueHeads] },
        ...attentionRules(model),
        ...renames({
          [`${HF}.mlp.gate_up_proj.weight`]: `${MEGATRON}.mlp.linear_fc1.weight`,
          [`${HF}.mlp.down_proj.weight`]: `${MEGATRON}.mlp.linear_fc2.weight`,
        }),
      ];
    },
  },
};
