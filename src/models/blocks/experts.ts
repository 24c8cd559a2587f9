import { type Block, normShapes, readFrequency, weightShapes, writeFrequency } from "./block.ts";
import { MLP_NORM, mlp, mlpModules, mlpShapes, readFfnSize } from "./mlp.ts";
import { BUFFER, REPLICATED } from "./module.ts";

export interface Experts {
  readonly count: number;
  readonly perToken: number;
  readonly ffnSize: number;
  /** Whether the chosen experts' weights sum to 1. */
  readonly normalized: boolean;
}

export const experts: Block<Experts> = {
  name: "experts",
  replaces: mlp.name,
  modules: [
    MLP_NORM,
    {
      name: "mlp.router",
      parameters: { weight: REPLICATED, bias: REPLICATED, local_tokens_per_expert: BUFFER, expert_bias: BUFFER },
    },
    ...mlpModules("mlp.experts.local_experts.{e}"),
  ],
  neutralArgs: {
    moe_router_enable_expert_bias: false,
    moe_apply_probs_on_input: false,
    moe_router_force_load_balancing: false,
    moe_router_group_topk: null,
    moe_router_topk_limited_devices: null,
    moe_expert_capacity_factor: null,
    moe_latent_size: null,
    moe_router_force_biased: null,
    moe_mlp_glu_interleave_size: null,
    moe_shared_expert_intermediate_size: null,
    moe_router_score_function: "softmax",
    moe_router_topk_scaling_factor: 1,
  },
  readArgs(args, layers) {
    if (!args.get("num_experts")) return undefined;
    const balancing = "moe_router_load_balancing_type";
    if (![args.get(balancing) ?? "none"].flat().every((type) => /^(none|(\w+_)?aux_loss)$/.test(String(type))))
      args.reject(balancing);
    const normalized = !args.flag("moe_router_pre_softmax");
    args.expect({ norm_topk_prob: normalized });
    return {
      count: args.size("num_experts"),
      perToken: args.size("moe_router_topk", 2),
      ffnSize: args.size("moe_ffn_hidden_size", readFfnSize(args)),
      normalized,
      layers: readFrequency(args, "moe_layer_freq", layers, (layer, period) => layer % period === 0),
    };
  },
  writeArgs: ({ count, ffnSize, perToken, normalized, layers }) => ({
    num_experts: count,
    moe_ffn_hidden_size: ffnSize,
    moe_router_topk: perToken,
    moe_router_pre_softmax: !normalized,
    moe_layer_freq: writeFrequency(layers) ?? 1,
  }),
  shapes: ({ count, ffnSize }, model) =>
    Object.assign(
      normShapes(MLP_NORM.name, model),
      weightShapes("mlp.router", [count, model.hiddenSize]),
      ...Array.from({ length: count }, (_, expert) => mlpShapes(`mlp.experts.local_experts.${expert}`, ffnSize, model)),
    ),
};
