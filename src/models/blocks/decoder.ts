// The decoder of Megatron-Core's GPT model, and the modules on either side of it.
import { learnsPositions } from "../architecture.ts";
import { hybridPattern, normShapes, type OuterModule, type Stack, weightShapes } from "./block.ts";
import { norm, REPLICATED, ROWS } from "./module.ts";

export const EMBEDDING = "embedding.word_embeddings.weight";
export const OUTPUT_LAYER = "output_layer.weight";

export const wordEmbeddings: OuterModule = {
  name: "embedding.word_embeddings",
  stage: "first",
  parameters: { weight: { cut: ROWS } },
  shapes: ({ vocabulary, hiddenSize }) => ({ [EMBEDDING]: [vocabulary, hiddenSize] }),
};

export const positionEmbeddings: OuterModule = {
  name: "embedding.position_embeddings",
  stage: "first",
  parameters: { weight: REPLICATED },
  shapes: (model) =>
    learnsPositions(model) ? weightShapes(positionEmbeddings.name, [model.maxPositions, model.hiddenSize]) : {},
};

export const decoderStack: Stack = {
  name: "decoder",
  stage: "split",
  isStacked: (args) =>
    !hybridPattern(args) &&
    !["hetereogenous_dist_checkpoint", "heterogeneous_block_specs", "is_hybrid_model"].some((name) =>
      args.flag(name),
    ) &&
    ["moe_layer_freq", "linear_attention_freq"].every((name) => (args.get(name) ?? 1) === 1),
};

export const finalNorm: OuterModule = {
  ...norm("decoder.final_layernorm"),
  extraState: "te-installed",
  stage: "last",
  precedesMtp: true,
  shapes: (model) => (model.hybrid ? {} : normShapes(finalNorm.name, model)),
};

export const hybridFinalNorm: OuterModule = {
  ...finalNorm,
  name: "decoder.final_norm",
  precedesMtp: false,
  shapes: (model) => (model.hybrid ? normShapes(hybridFinalNorm.name, model) : {}),
};

export const outputLayer: OuterModule = {
  name: "output_layer",
  stage: "last",
  parameters: { weight: { cut: ROWS }, bias: { cut: ROWS } },
  extraState: "always",
  shapes: ({ vocabulary, hiddenSize }) => ({ [OUTPUT_LAYER]: [vocabulary, hiddenSize] }),
};
