// What Llama and its descendants share.
import { float } from "../../encodings/pickle/values.ts";
import type { Rule } from "../../rules/rule.ts";
import type { JsonObject } from "../../storage/json.ts";
import { type Architecture, eachLayer, LLAMA3_SCALING, type Placed, type Rope } from "../architecture.ts";
import { type Attention, attention } from "../blocks/attention.ts";
import { settingsOf, withBlock } from "../blocks/block.ts";
import { type Mlp, mlp } from "../blocks/mlp.ts";
import { type Family, HEAD, renames } from "../family.ts";
import type { Fields } from "../fields.ts";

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

export function readDecoder(config: Fields): Architecture {
  const hiddenSize = config.size("hidden_size");
  const heads = config.size("num_attention_heads");
  config.expect({
    partial_rotary_factor: 1,
    is_causal: true,
    use_bidirectional_attention: false,
    rope_interleaved: false,
  });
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
    rope: readRope(config),
    stacks: denseLayers(layers, { heads, keyValueHeads, headSize, qkNorm: false }, ffnSize),
  };
}

/** transformers 5 says `rope_parameters`. It still reads the older `rope_scaling` and `rope_theta`, in this order. */
function readRope(config: Fields): Rope {
  const rope = config.inner(
    Object.keys(config.get("rope_scaling") ?? {}).length > 0 ? "rope_scaling" : "rope_parameters",
  );
  const base = rope.number("rope_theta", config.number("rope_theta", 10000));
  const types = { default: undefined, llama3: "llama3", linear: "linear" } as const;
  const type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", types, "default");
  rope.expect({ partial_rotary_factor: 1, full_attention: undefined, sliding_attention: undefined });
  if (type === "llama3") {
    for (const [key, value] of Object.entries(LLAMA3_SCALING)) {
      if (rope.get(key) !== value) rope.reject(key, `where Megatron always uses ${value}`);
    }
    config.expect({ original_max_position_embeddings: LLAMA3_SCALING.original_max_position_embeddings });
  }
  if (type === "linear" && !Number.isInteger(rope.number("factor")))
    rope.reject("factor", "where Megatron takes a whole number");
  return { base, scaling: type && { type, factor: rope.number("factor") } };
}

/** In the older spelling, which transformers 4 and 5 both read. */
export function writeDecoder(model: Architecture): JsonObject {
  const { base = 10000, scaling } = model.rope ?? {};
  const { heads, keyValueHeads, headSize } = attentionOf(model);
  const llama3 = { ...LLAMA3_SCALING, low_freq_factor: float(1), high_freq_factor: float(4) };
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
    rope_theta: float(base),
    rope_scaling: scaling
      ? { rope_type: scaling.type, factor: float(scaling.factor), ...(scaling.type === "llama3" && llama3) }
      : null,
  };
}

/** Everything but experts. */
export function decoderRules(model: Architecture): Rule[] {
  const { heads, keyValueHeads, qkNorm } = attentionOf(model);
  const dense = mlpOf(model).layers.includes(true);
  return [
    { rename: HEAD, to: "output_layer.weight", optional: true },
    ...renames({
      "model.embed_tokens.weight": "embedding.word_embeddings.weight",
      "model.norm.weight": "decoder.final_layernorm.weight",
      [`${HF}.input_layernorm.weight`]: `${MEGATRON}.input_layernorm.weight`,
      [`${HF}.post_attention_layernorm.weight`]: `${MEGATRON}.pre_mlp_layernorm.weight`,
      [`${HF}.self_attn.o_proj.{kind}`]: `${MEGATRON}.self_attention.linear_proj.{kind}`,
      ...(qkNorm && { [`${HF}.self_attn.{q,k}_norm.weight`]: `${MEGATRON}.self_attention.{q,k}_layernorm.weight` }),
    }),
    {
      concat: ["q", "k", "v"].map((part) => `${HF}.self_attn.${part}_proj.{kind}`),
      to: `${MEGATRON}.self_attention.linear_qkv.{kind}`,
      sizes: [heads, keyValueHeads, keyValueHeads],
      groups: keyValueHeads,
    },
    ...(dense ? mlpRules(`${HF}.mlp`, `${MEGATRON}.mlp`, MLP) : []),
  ];
}

/** The names of an MLP's gate, up and down projections. */
export type MlpNames = readonly [string, string, string];
export const MLP: MlpNames = ["gate_proj", "up_proj", "down_proj"];

export function mlpRules(from: string, to: string, [gate, up, down]: MlpNames): Rule[] {
  return [
    { concat: [`${from}.${gate}.{kind}`, `${from}.${up}.{kind}`], to: `${to}.linear_fc1.{kind}`, sizes: [1, 1] },
    { rename: `${from}.${down}.{kind}`, to: `${to}.linear_fc2.{kind}` },
  ];
}
