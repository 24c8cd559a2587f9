import type { Rule } from "../../rules/rule.ts";
import type { Architecture } from "../architecture.ts";
import { attention } from "../blocks/attention.ts";
import { type Block, hasBlock, patternOf, settingsOf, withBlock } from "../blocks/block.ts";
import { experts } from "../blocks/experts.ts";
import { MAMBA_KERNEL, mamba } from "../blocks/mamba.ts";
import { mlp } from "../blocks/mlp.ts";
import { sharedExperts } from "../blocks/shared-experts.ts";
import { type Family, HEAD, moduleRenames, renames } from "../family.ts";
import type { Fields } from "../fields.ts";
import { attentionRules, MEGATRON, writeDecoder } from "./decoder.ts";
import { withSigmoidExperts, writeSigmoidExperts } from "./deepseek-moe.ts";

const MIXER = "backbone.layers.{n}.mixer";
const SYMBOLS: Record<string, string> = {
  mamba: "M",
  linear_attention: "M",
  attention: "*",
  full_attention: "*",
  mlp: "-",
  moe: "E",
};
/** Megatron's Mamba norm has it whatever the args say. */
const MAMBA_EPSILON = 1e-5;

export const nemotronH: Family = {
  modelType: "nemotron_h",
  className: "NemotronHForCausalLM",
  publishedCode: "modeling_nemotron_h",
  defaults: {
    num_key_value_heads: 8,
    n_routed_experts: 8,
    num_experts_per_tok: 2,
    moe_intermediate_size: 7688,
    norm_topk_prob: true,
  },
  embedding: "backbone.embeddings.weight",
  normalize: [
    ...renames({ "model.*": "backbone.*", "backbone.embedding.weight": "backbone.embeddings.weight" }),
    { unstack: `${MIXER}.experts.{up,down}_proj`, to: `${MIXER}.experts.{e}.{up,down}_proj.weight` },
  ],
  readConfig,
  writeConfig(model) {
    const { rms_norm_eps, hidden_act, rope_theta, rope_scaling, ...sizes } = writeDecoder(model);
    const mixer = settingsOf(model, mamba);
    return {
      ...sizes,
      layer_norm_epsilon: rms_norm_eps,
      hybrid_override_pattern: patternOf(model, [attention, mamba, mlp, experts]),
      mamba_num_heads: mixer?.heads,
      mamba_head_dim: mixer?.headSize,
      n_groups: mixer?.groups,
      ssm_state_size: mixer?.stateSize,
      // transformers clamps each time step to this, and Megatron does not clamp. Zero would fail in its logarithm.
      time_step_min: 1e-9,
      ...writeSigmoidExperts(model),
      moe_shared_expert_intermediate_size: settingsOf(model, sharedExperts)?.ffnSize,
    };
  },
  readDropout: (config) => ({
    attention: config.number("attention_dropout", 0),
    hidden: config.number("hidden_dropout", 0),
  }),
  suits: (model) => model.hybrid === true,
  inexact: (model) =>
    hasBlock(model, mamba) &&
    model.normEpsilon !== MAMBA_EPSILON &&
    `Mamba's own norm has an epsilon of ${MAMBA_EPSILON} in Megatron, and ${model.normEpsilon} in transformers`,
  rules: {
    megatron: megatronRules,
    transformers: () => [
      { stack: `${MIXER}.experts.{e}.{up,down}_proj.weight`, to: `${MIXER}.experts.{up,down}_proj`, optional: true },
      { rename: "backbone.*", to: "model.*" },
    ],
  },
};

function readSymbols(config: Fields): string[] {
  const key = ["layers_block_type", "layer_types"].find((it) => config.has(it)) ?? "hybrid_override_pattern";
  const stated = config.get(key) ?? "ME*-";
  const symbols = Array.isArray(stated) ? stated.map((type) => SYMBOLS[type]) : [...String(stated)];
  if (symbols.some((symbol) => !Object.values(SYMBOLS).includes(symbol))) config.reject(key);
  return symbols;
}

function readConfig(config: Fields): Architecture {
  config.expect({ mlp_hidden_act: "relu2", mamba_hidden_act: "silu" });
  config.expect({ sliding_window: undefined, moe_latent_size: undefined });
  config.expect({ attention_bias: false, mlp_bias: false, use_bias: false, mamba_proj_bias: false });
  config.expect({ use_conv_bias: true, mamba_conv_bias: true, conv_kernel: MAMBA_KERNEL, mamba_d_conv: MAMBA_KERNEL });
  const [least, most] = config.list("time_step_limit", 2) ?? [0];
  if (least !== 0 || Number.isFinite(most)) config.reject("time_step_limit");
  const symbols = readSymbols(config);
  const layersWith = ({ symbol }: Block): boolean[] => symbols.map((it) => it === symbol);
  let model: Architecture = {
    hiddenSize: config.size("hidden_size"),
    vocabulary: config.size("vocab_size"),
    maxPositions: config.size("max_position_embeddings", 4096),
    tied: config.flag("tie_word_embeddings"),
    norm: "rms",
    normEpsilon: config.number("layer_norm_epsilon", 1e-5),
    activation: "squared-relu",
    bias: "none",
    noPositions: true,
    hybrid: true,
    stacks: { decoder: { count: symbols.length, blocks: {} } },
  };
  const heads = config.size("num_attention_heads");
  model = withBlock(model, attention, {
    heads,
    keyValueHeads: config.size("num_key_value_heads", heads),
    headSize: config.size("head_dim", config.size("attention_head_dim", 128)),
    qkNorm: false,
    layers: layersWith(attention),
  });
  model = withBlock(model, mlp, { ffnSize: config.size("intermediate_size", 21504), layers: layersWith(mlp) });
  model = withBlock(model, mamba, {
    heads: config.size("mamba_num_heads", 128),
    headSize: config.size("mamba_head_dim", 64),
    groups: config.size("mamba_n_groups", config.size("n_groups", 8)),
    stateSize: config.size("ssm_state_size", 128),
    layers: layersWith(mamba),
  });
  const layers = layersWith(experts);
  if (!layers.includes(true)) return model;
  const ffnSize = config.size("moe_shared_expert_intermediate_size", 7688);
  return withBlock(withSigmoidExperts(model, config, layers), sharedExperts, { ffnSize, gated: false, layers });
}

/** Every layer is published as a `norm` and a `mixer`, whichever block it has. */
function megatronRules(model: Architecture): Rule[] {
  const inLayers = (block: Block, norm: string, rules: Rule[]): Rule[] => {
    const layers = settingsOf(model, block)?.layers.flatMap((has, layer) => (has ? [layer] : [])) ?? [];
    const choice = layers.length === 1 ? layers[0] : `{${layers}}`;
    const own = { rename: `backbone.layers.${choice}.norm.weight`, to: `decoder.layers.${choice}.${norm}.weight` };
    return layers.length > 0 ? [own, ...rules] : [];
  };
  const linears = (from: string, to: string): Rule[] =>
    moduleRenames(from, to, { up_proj: "linear_fc1", down_proj: "linear_fc2" });
  return [
    { rename: HEAD, to: "output_layer.weight", optional: true },
    { rename: nemotronH.embedding, to: "embedding.word_embeddings.weight" },
    { rename: "backbone.norm_f.weight", to: "decoder.final_norm.weight" },
    ...inLayers(attention, "input_layernorm", attentionRules(model, MIXER)),
    ...inLayers(mlp, "pre_mlp_layernorm", linears(MIXER, `${MEGATRON}.mlp`)),
    ...inLayers(mamba, "norm", [
      { rename: `${MIXER}.conv1d.{kind}`, to: `${MEGATRON}.mixer.conv1d_{kind}` },
      { rename: `${MIXER}.{A_log,D,dt_bias}`, to: `${MEGATRON}.mixer.{A_log,D,dt_bias}` },
      { rename: `${MIXER}.{in_proj,norm,out_proj}.weight`, to: `${MEGATRON}.mixer.{in_proj,norm,out_proj}.weight` },
    ]),
    ...inLayers(experts, "pre_mlp_layernorm", [
      { rename: `${MIXER}.gate.weight`, to: `${MEGATRON}.mlp.router.weight` },
      { rename: `${MIXER}.gate.e_score_correction_bias`, to: `${MEGATRON}.mlp.router.expert_bias` },
      ...linears(`${MIXER}.experts.{e}`, `${MEGATRON}.mlp.experts.local_experts.{e}`),
      ...linears(`${MIXER}.shared_experts`, `${MEGATRON}.mlp.shared_experts`),
    ]),
  ];
}
