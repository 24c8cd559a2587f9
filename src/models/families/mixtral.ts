import { eachLayer } from "../architecture.ts";
import type { Family } from "../family.ts";
import { decoder } from "./decoder.ts";
import { expertRules } from "./experts.ts";
import { mistral } from "./mistral.ts";

export const mixtral: Family = {
  ...decoder,
  modelType: "mixtral",
  className: "MixtralForCausalLM",
  defaults: { ...mistral.defaults, rms_norm_eps: 1e-5, rope_theta: 1e6, sliding_window: null },
  readConfig(config) {
    const model = mistral.readConfig(config);
    const experts = {
      count: config.size("num_local_experts", config.size("num_experts", 8)),
      perToken: config.size("num_experts_per_tok", 2),
      ffnSize: model.ffnSize,
      normalized: true,
      layers: eachLayer(model.layers),
    };
    return { ...model, experts };
  },
  writeConfig: (model) => ({
    ...mistral.writeConfig(model),
    intermediate_size: (model.experts ?? model).ffnSize,
    num_local_experts: model.experts?.count,
    num_experts_per_tok: model.experts?.perToken,
  }),
  rules: expertRules("block_sparse_moe", ["w1", "w3", "w2"]),
};
