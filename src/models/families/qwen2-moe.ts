import { hasBlock } from "../blocks/block.ts";
import { sharedExperts } from "../blocks/shared-experts.ts";
import type { Family } from "../family.ts";
import { decoder, readDecoder } from "./decoder.ts";
import { expertRules } from "./experts.ts";
import { gatedSharedExpertRules, withGatedSharedExpert, withQwenExperts, writeQwenExperts } from "./qwen-moe.ts";
import { qwen2, withQwenWindow } from "./qwen2.ts";

export const qwen2Moe: Family = {
  ...decoder,
  modelType: "qwen2_moe",
  className: "Qwen2MoeForCausalLM",
  defaults: {
    ...qwen2.defaults,
    num_key_value_heads: 16,
    num_experts: 60,
    num_experts_per_tok: 4,
    moe_intermediate_size: 1408,
    shared_expert_intermediate_size: 5632,
  },
  readConfig(config) {
    const slides = (layer: number): boolean => layer % 2 === 0 && layer < config.number("max_window_layers", 28);
    const model = withQwenWindow(readDecoder(config), config, slides);
    const bias = config.flag("qkv_bias", true) ? "qkv" : "none";
    return withGatedSharedExpert(withQwenExperts({ ...model, bias }, config), config);
  },
  writeConfig: (model) => ({ ...qwen2.writeConfig(model), qkv_bias: model.bias === "qkv", ...writeQwenExperts(model) }),
  suits: (model) => hasBlock(model, sharedExperts),
  rules: expertRules({ more: gatedSharedExpertRules }),
};
