import { settingsOf, withBlock } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import type { Family } from "../family.ts";
import { decoder, mlpOf } from "./decoder.ts";
import { expertRules } from "./experts.ts";
import { mistral } from "./mistral.ts";

export const mixtral: Family = {
  ...decoder,
  modelType: "mixtral",
  className: "MixtralForCausalLM",
  defaults: { ...mistral.defaults, rms_norm_eps: 1e-5, rope_theta: 1e6, sliding_window: null },
  readConfig(config) {
    const model = mistral.readConfig(config);
    return withBlock(model, experts, {
      count: config.size("num_local_experts", config.size("num_experts", 8)),
      perToken: config.size("num_experts_per_tok", 2),
      ffnSize: mlpOf(model).ffnSize,
      normalized: true,
    });
  },
  writeConfig: (model) => ({
    ...mistral.writeConfig(model),
    intermediate_size: (settingsOf(model, experts) ?? mlpOf(model)).ffnSize,
    num_local_experts: settingsOf(model, experts)?.count,
    num_experts_per_tok: settingsOf(model, experts)?.perToken,
  }),
  rules: expertRules("block_sparse_moe", ["w1", "w3", "w2"]),
};
