// Qwen's vision-language models: a family's language model, behind the tower that they share.
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import type { Architecture, Rope, Tower } from "../architecture.ts";
import { deepStack, LANGUAGE_MODEL, readTower, VISION_MODEL, visionConfig, visionStack } from "../blocks/vision.ts";
import { type Family, renames } from "../family.ts";
import { ropeFields } from "./rope.ts";

const VISUAL = "model.visual.";

interface Multimodal extends Pick<Family, "modelType" | "className" | "defaults"> {
  readonly visionDefaults?: JsonObject;
  /** The default of `mrope_section`. */
  readonly sections: readonly number[];
}

/** The family whose `text_config` is one of `text`'s. */
export function withVisionTower(text: Family, { visionDefaults, sections, ...own }: Multimodal): Family {
  return {
    ...own,
    embedding: text.embedding.replace("model.", `model.${LANGUAGE_MODEL}`),
    normalize: [{ rename: "{language_model,visual}.*", to: "model.{language_model,visual}.*" }, { drop: "*.inv_freq" }],
    eitherWayRound: text.eitherWayRound,
    readConfig(config) {
      const inner = config.inner("text_config", text.defaults);
      const [model, rope] = [text.readConfig(inner), ropeFields(inner)];
      if (model.rope?.scaling) rope.reject(rope.has("rope_type") ? "rope_type" : "type", "in a multimodal model");
      return {
        ...model,
        tied: config.flag("tie_word_embeddings", model.tied),
        rope: { ...(model.rope as Rope), sections: (rope.list("mrope_section", 3) as number[]) ?? sections },
        tower: readTower(config, model.hiddenSize, visionDefaults),
      };
    },
    writeConfig(model) {
      const [tower, mrope_section] = [model.tower as Tower, model.rope?.sections];
      const rope_scaling = { rope_type: "default", mrope_section, mrope_interleaved: true };
      return {
        text_config: { model_type: text.modelType, ...text.writeConfig(model), rope_scaling },
        vision_config: visionConfig(tower, model.hiddenSize),
        ...tower.tokens,
        tie_word_embeddings: model.tied,
      };
    },
    readDropout: (config) => ({ attention: config.inner("text_config").number("attention_dropout", 0), hidden: 0 }),
    suits: ({ tower }) => tower !== undefined,
    rules: {
      ...text.rules,
      torchtitan: undefined,
      megatron: (model) => [
        ...towerRules(model),
        { rename: `model.${LANGUAGE_MODEL}*`, to: "model.*" },
        ...text.rules.megatron(model),
        {
          rename: "{embedding,decoder,mtp,output_layer}.*",
          to: `${LANGUAGE_MODEL}{embedding,decoder,mtp,output_layer}.*`,
        },
      ],
    },
  };
}

function towerRules(model: Architecture): Rule[] {
  const { heads, deepLayers } = model.tower as Tower;
  const [block, layer] = [`${VISUAL}blocks.{n}`, `${visionStack.name}.layers.{n}`];
  const qkv = ["q", "k", "v"].map((part) => `${block}.attn.${part}.{kind}`);
  const merger = (from: string, to: string): Record<string, string> => ({
    [`${from}.norm.{kind}`]: `${to}.patch_norm.{kind}`,
    [`${from}.linear_{fc}.{kind}`]: `${to}.linear_{fc}.{kind}`,
  });
  return [
    { split: `${block}.attn.qkv.{kind}`, to: qkv },
    { concat: qkv, to: `${layer}.self_attention.linear_qkv.{kind}`, sizes: [1, 1, 1], groups: heads },
    ...renames({
      [`${block}.norm1.{kind}`]: `${layer}.input_layernorm.{kind}`,
      [`${block}.attn.proj.{kind}`]: `${layer}.self_attention.linear_proj.{kind}`,
      [`${block}.norm2.{kind}`]: `${layer}.pre_mlp_layernorm.{kind}`,
      [`${block}.mlp.*`]: `${layer}.mlp.*`,
      [`${VISUAL}{patch_embed,pos_embed}.*`]: `${VISION_MODEL}{patch_embed,pos_embed}.*`,
      ...merger(`${VISUAL}merger`, `${VISION_MODEL}merger`),
      ...(deepLayers.length > 0 && merger(`${VISUAL}deepstack_merger_list.{n}`, `${deepStack.name}.{n}`)),
    }),
  ];
}
