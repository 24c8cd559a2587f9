import { type Family, moduleRenames } from "../family.ts";
import {
  attentionOf,
  attentionRules,
  decoder,
  HF,
  MEGATRON,
  normRules,
  outerRules,
  readDecoder,
  withWindow,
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
    return withWindow(readDecoder(config, readRope(config, true)), config);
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
        ...moduleRenames(`${HF}.mlp`, `${MEGATRON}.mlp`, { gate_up_proj: "linear_fc1", down_proj: "linear_fc2" }),
      ];
    },
  },
};
