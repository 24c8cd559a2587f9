import type { Family } from "../family.ts";
import { decoder } from "./decoder.ts";
import { expertRules, withExpertsForMlp, writeExpertsForMlp } from "./experts.ts";
import { mistral } from "./mistral.ts";

export const mixtral: Family = {
  ...decoder,
  modelType: "mixtral",
  className: "MixtralForCausalLM",
  defaults: { ...mistral.defaults, rms_norm_eps: 1e-5, rope_theta: 1e6, sliding_window: null },
  readConfig: (config) =>
    withExpertsForMlp(mistral.readConfig(config), {
      count: config.size("num_local_experts", config.size("num_experts", 8)),
      perToken: config.size("num_experts_per_tok", 2),
      normalized: true,
    }),
  writeConfig: (model) => ({ ...mistral.writeConfig(model), ...writeExpertsForMlp(model) }),
  rules: expertRules({ block: "block_sparse_moe", names: ["w1", "w3", "w2"] }),
};
