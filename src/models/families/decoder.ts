// What Llama and its descendants share.
import { float } from "../../encodings/pickle/values.ts";
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Architecture, eachLayer, type Placed, type Rope } from "../architecture.ts";
import { type Attention, attention, slidingWindow } from "../blocks/attention.ts";
import { hasBlock, settingsOf, withBlock } from "../blocks/block.ts";
import { type LatentAttention, latentAttention } from "../blocks/latent-attention.ts";
import { type Mlp, mlp } from "../blocks/mlp.ts";
import { type Family, HEAD, moduleRenames, renames } from "../family.ts";
import type { Fields } from "../fields.ts";
import { readRope, writeRope } from "./rope.ts";

export const HF = "model.layers.{n}";
export const MEGATRON = "decoder.layers.{n}";

export const decoder: Pick<Family, "embedding" | "normalize"> = {
  embedding: "model.embed_tokens.weight",
  normalize: [
    { rename: "{embed_tokens,layers,norm}.*", to: "model.{embed_tokens,layers,norm}.*" },
    { drop: "*.rotary_emb.inv_freq" },
  ],
};

/** Layers that each have attention and an MLP. Other blocks may take their place, and their settings then stay. */
export function denseLayers(count: number, heads: Attention, ffnSize: number): Architecture["stacks"] {
  const layers = eachLayer(count);
  const blocks = { [attention.name]: { ...heads, layers }, [mlp.name]: { ffnSize, layers } };
  return { decoder: { count, blocks } };
}

export const attentionOf = (model: Architecture): Placed<Attention> =>
  settingsOf(model, attention) as Placed<Attention>;
export const mlpOf = (model: Architecture): Placed<Mlp> => settingsOf(model, mlp) as Placed<Mlp>;
export const layersOf = (model: Architecture): number => model.stacks.decoder.count;

export function withAttention(model: Architecture, changes: Partial<Attention>): Architecture {
  return withBlock(model, attention, { ...attentionOf(model), ...changes });
}

/** Gives `layers`, by default all, the config's `sliding_window` if it has one. */
export function withWindow(model: Architecture, config: Fields, layers = eachLayer(layersOf(model))): Architecture {
  return withAttention(model, { window: slidingWindow(config.optionalSize("sliding_window"), layers) });
}

export function readDecoder(config: Fields, rope: Rope = readRope(config)): Architecture {
  const hiddenSize = config.size("hidden_size");
  const heads = config.size("num_attention_heads");
  config.expect({ is_causal: true, use_bidirectional_attention: false, rope_interleaved: false });
  const keyValueHeads = config.size("num_key_value_heads", heads);
  const headSize = config.size("head_dim", Math.floor(hiddenSize / heads));
  const [layers, ffnSize] = [config.size("num_hidden_layers"), config.size("intermediate_size")];
  return {
    hiddenSize,
    vocabulary: config.size("vocab_size"),
    maxPositions: config.size("max_position_embeddings"),
    tied: config.flag("tie_word_embeddings"),
    norm: "rms",
    normEpsilon: config.number("rms_norm_eps"),
    activation: config.choice("hidden_act", { silu: "swiglu", swish: "swiglu" } as const, "silu"),
    bias: "none",
    rope,
    stacks: denseLayers(layers, { heads, keyValueHeads, headSize, qkNorm: false }, ffnSize),
  };
}

const FULL = "full_attention";

/** Which layers are of this type, rather than of full attention. `usual` says so where the config does not. */
export function readLayerTypes(
  model: Architecture,
  config: Fields,
  type: string,
  usual: (layer: number) => boolean,
): boolean[] {
  const count = layersOf(model);
  const types = config.list("layer_types", count);
  if (types?.some((it) => it !== FULL && it !== type)) config.reject("layer_types");
  return eachLayer(count, (layer) => (types ? types[layer] === type : usual(layer)));
}

export function writeLayerTypes(model: Architecture, type: string, layers?: readonly boolean[]): string[] {
  return Array.from({ length: layersOf(model) }, (_, layer) => (layers?.[layer] ? type : FULL));
}

export function writeDecoder(model: Architecture): JsonObject {
  const { heads, keyValueHeads, headSize } = attentionOf(model);
  return {
    num_hidden_layers: layersOf(model),
    hidden_size: model.hiddenSize,
    num_attention_heads: heads,
    num_key_value_heads: keyValueHeads,
    head_dim: headSize,
    intermediate_size: mlpOf(model).ffnSize,
    vocab_size: model.vocabulary,
    max_position_embeddings: model.maxPositions,
    tie_word_embeddings: model.tied,
    rms_norm_eps: float(model.normEpsilon),
    hidden_act: "silu",
    ...writeRope(model.rope),
  };
}

/** Everything but experts and linear attention. */
export function decoderRules(model: Architecture): Rule[] {
  return [
    ...outerRules(),
    ...normRules(),
    ...(hasBlock(model, attention) ? attentionRules(model) : []),
    ...(hasBlock(model, latentAttention) ? latentAttentionRules(model) : []),
    ...(hasBlock(model, mlp) ? mlpRules(`${HF}.mlp`, `${MEGATRON}.mlp`) : []),
  ];
}

/** For what is in no layer. */
export function outerRules(): Rule[] {
  return [
    { rename: HEAD, to: "output_layer.weight", optional: true },
    { rename: decoder.embedding, to: "embedding.word_embeddings.weight" },
    { rename: "model.norm.weight", to: "decoder.final_layernorm.weight" },
  ];
}

export function normRules(): Rule[] {
  return moduleRenames(HF, MEGATRON, {
    input_layernorm: "input_layernorm",
    post_attention_layernorm: "pre_mlp_layernorm",
  });
}

export function attentionRules(model: Architecture, from = `${HF}.self_attn`): Rule[] {
  const { heads, keyValueHeads, qkNorm, gated } = attentionOf(model);
  const [query, key, value] = ["q", "k", "v"].map((part) => `${from}.${part}_proj.{kind}`);
  // A gated query projection has, for each head, its query and then its gate.
  const queries = gated ? [`${from}.queries.{kind}`, `${from}.gates.{kind}`] : [query];
  return [
    ...renames({
      [`${from}.o_proj.{kind}`]: `${MEGATRON}.self_attention.linear_proj.{kind}`,
      ...(qkNorm && { [`${from}.{q,k}_norm.weight`]: `${MEGATRON}.self_attention.{q,k}_layernorm.weight` }),
    }),
    ...(gated ? [{ split: query, to: queries, groups: heads }] : []),
    {
      concat: [...queries, key, value],
      to: `${MEGATRON}.self_attention.linear_qkv.{kind}`,
      sizes: [...queries.map(() => heads), keyValueHeads, keyValueHeads],
      groups: keyValueHeads,
    },
  ];
}

function latentAttentionRules(model: Architecture): Rule[] {
  const { queryRank } = settingsOf(model, latentAttention) as LatentAttention;
  return moduleRenames(`${HF}.self_attn`, `${MEGATRON}.self_attention`, {
    ...(queryRank === undefined
      ? { q_proj: "linear_q_proj" }
      : { q_a_proj: "linear_q_down_proj", q_a_layernorm: "q_layernorm", q_b_proj: "linear_q_up_proj" }),
    kv_a_proj_with_mqa: "linear_kv_down_proj",
    kv_a_layernorm: "kv_layernorm",
    kv_b_proj: "linear_kv_up_proj",
    o_proj: "linear_proj",
  });
}

/** The names of an MLP's gate, up and down projections. */
export const MLP = ["gate_proj", "up_proj", "down_proj"];

export function mlpRules(from: string, to: string, [gate, up, down] = MLP): Rule[] {
  return [
    { concat: [`${from}.${gate}.{kind}`, `${from}.${up}.{kind}`], to: `${to}.linear_fc1.{kind}`, sizes: [1, 1] },
    { rename: `${from}.${down}.{kind}`, to: `${to}.linear_fc2.{kind}` },
  ];
}
