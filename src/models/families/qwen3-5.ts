// Qwen3.5. Its language models are Qwen3-Next's, with the delta net's projections published apart.
import type { Rule } from "../../rules/rule.ts";
import { hasBlock, settingsOf } from "../blocks/block.ts";
import type { DeltaNet } from "../blocks/delta-net.ts";
import { experts } from "../blocks/experts.ts";
import { withMtp } from "../blocks/mtp.ts";
import type { Family } from "../family.ts";
import { decoder } from "./decoder.ts";
import { mixerRules, qwen3Next, readMixers, sections, writeMixers } from "./qwen3-next.ts";
import { withVisionTower } from "./vision.ts";

function splitRules({ keyHeads, valueHeads, keySize, valueSize }: DeltaNet): Rule[] {
  const [keys, values] = [keyHeads * keySize, valueHeads * valueSize];
  return [{ split: sections("qkv")[0], to: sections("q k v"), sizes: [keys, keys, values] }];
}

export const qwen35Text: Family = {
  ...decoder,
  modelType: "qwen3_5_text",
  className: "Qwen3_5ForCausalLM",
  defaults: { ...qwen3Next.defaults, num_key_value_heads: 4 },
  normalize: [{ rename: "model.language_model.*", to: "model.*" }, ...decoder.normalize],
  readConfig: (config) => withMtp(readMixers(config), 1),
  writeConfig: writeMixers,
  suits: (model) => model.zeroCenteredNorms === true && !hasBlock(model, experts),
  rules: mixerRules(splitRules),
};

export const qwen35MoeText: Family = {
  ...qwen35Text,
  modelType: "qwen3_5_moe_text",
  className: "Qwen3_5MoeForCausalLM",
  // Its config has no `intermediate_size`, because every layer has experts.
  defaults: { ...qwen3Next.defaults, num_experts: 256, num_experts_per_tok: 8, intermediate_size: 512 },
  readConfig(config) {
    const model = qwen3Next.readConfig(config);
    config.expect({ norm_topk_prob: true, decoder_sparse_step: 1 });
    if (settingsOf(model, experts)?.layers.includes(false)) config.reject("mlp_only_layers");
    return model;
  },
  writeConfig: qwen3Next.writeConfig,
  // Its args are those of a Qwen3-Next.
  suits: () => false,
};

const MULTIMODAL = {
  defaults: {
    image_token_id: 248056,
    video_token_id: 248057,
    vision_start_token_id: 248053,
    vision_end_token_id: 248054,
  },
  sections: [11, 11, 10],
};

export const qwen35 = withVisionTower(qwen35Text, {
  ...MULTIMODAL,
  modelType: "qwen3_5",
  className: "Qwen3_5ForConditionalGeneration",
});

export const qwen35Moe = withVisionTower(qwen35MoeText, {
  ...MULTIMODAL,
  modelType: "qwen3_5_moe",
  className: "Qwen3_5MoeForConditionalGeneration",
});
