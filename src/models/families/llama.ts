import type { Family } from "../family.ts";
import { attentionOf, decoder, decoderRules, readDecoder, writeDecoder } from "./decoder.ts";
import { torchtitanLlamaRules } from "./torchtitan.ts";

export const llama: Family = {
  ...decoder,
  modelType: "llama",
  className: "LlamaForCausalLM",
  defaults: { max_position_embeddings: 2048, rms_norm_eps: 1e-6 },
  readConfig(config) {
    const model = readDecoder(config);
    const bias = config.flag("attention_bias");
    if (config.flag("mlp_bias") !== bias) config.reject("mlp_bias", `and attention_bias is ${bias}`);
    // transformers' Llama has no window, but servers apply one if the config names it.
    if (config.size("sliding_window", model.maxPositions) < model.maxPositions) config.reject("sliding_window");
    return { ...model, bias: bias ? "all" : "none" };
  },
  writeConfig: (model) => ({
    ...writeDecoder(model),
    attention_bias: model.bias === "all",
    mlp_bias: model.bias === "all",
  }),
  // Its config class refuses any other width.
  suits: (model) => model.hiddenSize % attentionOf(model).heads === 0,
  rules: { megatron: decoderRules, torchtitan: torchtitanLlamaRules },
};
