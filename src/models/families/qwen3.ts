import type { Family } from "../family.ts";
import { withAttention } from "./decoder.ts";
import { qwen2 } from "./qwen2.ts";
import { torchtitanRules } from "./torchtitan.ts";

export const qwen3: Family = {
  ...qwen2,
  modelType: "qwen3",
  className: "Qwen3ForCausalLM",
  defaults: { ...qwen2.defaults, head_dim: 128 },
  readConfig(config) {
    config.expect({ attention_bias: false });
    return withAttention({ ...qwen2.readConfig(config), bias: "none" }, { qkNorm: true });
  },
  writeConfig: (model) => ({ ...qwen2.writeConfig(model), attention_bias: false }),
  rules: { ...qwen2.rules, torchtitan: torchtitanRules },
};
