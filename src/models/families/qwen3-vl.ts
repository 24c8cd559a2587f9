import type { Rule } from "../../rules/rule.ts";
import type { Architecture } from "../architecture.ts";
import { settingsOf } from "../blocks/block.ts";
import { type Experts, experts } from "../blocks/experts.ts";
import type { Family } from "../family.ts";
import { decoderRules, HF, MEGATRON } from "./decoder.ts";
import { qwen3 } from "./qwen3.ts";
import { qwen3Moe } from "./qwen3-moe.ts";
import { withVisionTower } from "./vision.ts";

const TEXT_DEFAULTS = { max_position_embeddings: 128000, rms_norm_eps: 1e-6, rope_theta: 500000 };
const SHARED = {
  defaults: {
    image_token_id: 151655,
    video_token_id: 151656,
    vision_start_token_id: 151652,
    vision_end_token_id: 151653,
  },
  visionDefaults: { deepstack_visual_indexes: [8, 16, 24] },
  sections: [24, 20, 20],
};

const text: Family = {
  ...qwen3,
  modelType: "qwen3_vl_text",
  defaults: { ...qwen3.defaults, ...TEXT_DEFAULTS },
  readConfig(config) {
    config.expect({ use_sliding_window: false });
    return qwen3.readConfig(config);
  },
};

const moeText: Family = {
  ...qwen3Moe,
  modelType: "qwen3_vl_moe_text",
  defaults: {
    ...TEXT_DEFAULTS,
    num_key_value_heads: 16,
    intermediate_size: 5632,
    num_experts: 60,
    num_experts_per_tok: 4,
    moe_intermediate_size: 1408,
    norm_topk_prob: true,
  },
  readConfig(config) {
    const model = qwen3Moe.readConfig(config);
    // transformers heeds neither of the first two, and Bridge gives every layer experts.
    config.expect({ use_sliding_window: false, norm_topk_prob: true, decoder_sparse_step: 1 });
    if (config.list("mlp_only_layers")?.length) config.reject("mlp_only_layers");
    return model;
  },
  eitherWayRound: transposed,
  rules: { megatron: stackedExpertRules, transformers: transposeExperts },
};

/** Experts are published as `[experts, in, out]`. Only their shapes tell that, so square ones stay as transformers holds them. */
function transposed(model: Architecture): string[] {
  const { ffnSize } = settingsOf(model, experts) as Experts;
  return [ffnSize, 2 * ffnSize].includes(model.hiddenSize) ? [] : ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
}

function transposeExperts(model: Architecture): Rule[] {
  return transposed(model).map((name) => ({ transpose: `*.${name}`, order: [0, 2, 1] }));
}

function stackedExpertRules(model: Architecture): Rule[] {
  const { count } = settingsOf(model, experts) as Experts;
  const each = `${MEGATRON}.mlp.experts.local_experts.{e}`;
  return [
    ...decoderRules(model),
    { rename: `${HF}.mlp.gate.weight`, to: `${MEGATRON}.mlp.router.weight` },
    ...transposeExperts(model),
    { unstack: `${HF}.mlp.experts.gate_up_proj`, to: `${each}.linear_fc1.weight`, count },
    { unstack: `${HF}.mlp.experts.down_proj`, to: `${each}.linear_fc2.weight`, count },
  ];
}

export const qwen3Vl = withVisionTower(text, {
  ...SHARED,
  modelType: "qwen3_vl",
  className: "Qwen3VLForConditionalGeneration",
});

export const qwen3VlMoe = withVisionTower(moeText, {
  ...SHARED,
  modelType: "qwen3_vl_moe",
  className: "Qwen3VLMoeForConditionalGeneration",
});
