import { float } from "../../encodings/pickle/values.ts";
import type { Fields } from "../fields.ts";
import { type Block, normShapes, readFrequency, weightShapes, writeFrequency } from "./block.ts";
import { MLP_NORM, mlp, mlpModules, mlpShapes, readFfnSize } from "./mlp.ts";
import { BUFFER, REPLICATED } from "./module.ts";

export interface Experts {
  readonly count: number;
  readonly perToken: number;
  readonly ffnSize: number;
  /** Whether the chosen experts' weights sum to 1. */
  readonly normalized: boolean;
  /** Whether scores are sigmoids, rather than a softmax. */
  readonly sigmoid?: boolean;
  /** Whether a bias that balances the load is added to the scores, for the choice alone. */
  readonly selectionBias?: boolean;
  /** What multiplies the chosen experts' weights, if not 1. */
  readonly scale?: number;
  /** Where a token's experts come from only some groups of them. */
  readonly groups?: { readonly count: number; readonly chosen: number };
}

/** Leaves out a scale or groups that have no effect. */
export function routing(scale: number, groups: number, chosen: number): Pick<Experts, "scale" | "groups"> {
  return { scale: scale === 1 ? undefined : scale, groups: chosen < groups ? { count: groups, chosen } : undefined };
}

export function readExpertLayers(args: Fields, layers: number): boolean[] {
  return readFrequency(args, "moe_layer_freq", layers, (layer, period) => layer % period === 0);
}

/** Each with the value that turns it off. */
const NEUTRAL = {
  moe_apply_probs_on_input: false,
  moe_router_force_load_balancing: false,
  moe_router_topk_limited_devices: null,
  moe_expert_capacity_factor: null,
  moe_latent_size: null,
  moe_router_force_biased: null,
  moe_mlp_glu_interleave_size: null,
};

export const experts: Block<Experts> = {
  name: "experts",
  replaces: mlp.name,
  symbol: "E",
  modules: [
    MLP_NORM,
    {
      name: "mlp.router",
      parameters: { weight: REPLICATED, bias: REPLICATED, local_tokens_per_expert: BUFFER, expert_bias: BUFFER },
    },
    ...mlpModules("mlp.experts.local_experts.{e}"),
  ],
  readArgs(args, layers) {
    if (!args.get("num_experts")) return undefined;
    args.expect(NEUTRAL);
    const balancing = "moe_router_load_balancing_type";
    if (![args.get(balancing) ?? "none"].flat().every((type) => /^(none|(\w+_)?aux_loss)$/.test(String(type))))
      args.reject(balancing);
    const perToken = args.size("moe_router_topk", 2);
    const sigmoid = args.choice("moe_router_score_function", { softmax: false, sigmoid: true }, "softmax");
    const normalized = sigmoid ? perToken > 1 : !args.flag("moe_router_pre_softmax");
    const groups = args.size("moe_router_num_groups", 1);
    args.expect({ norm_topk_prob: normalized });
    return {
      count: args.size("num_experts"),
      perToken,
      ffnSize: args.size("moe_ffn_hidden_size", readFfnSize(args)),
      normalized,
      sigmoid,
      selectionBias: args.flag("moe_router_enable_expert_bias"),
      ...routing(args.number("moe_router_topk_scaling_factor", 1), groups, args.size("moe_router_group_topk", groups)),
      layers: readExpertLayers(args, layers),
    };
  },
  writeArgs: ({ count, ffnSize, perToken, normalized, sigmoid, selectionBias, scale, groups, layers }) => ({
    num_experts: count,
    moe_ffn_hidden_size: ffnSize,
    moe_router_topk: perToken,
    moe_router_pre_softmax: !normalized && !sigmoid,
    moe_layer_freq: writeFrequency(layers) ?? 1,
    ...(sigmoid && { moe_router_score_function: "sigmoid" }),
    ...(selectionBias && { moe_router_enable_expert_bias: true }),
    ...(scale !== undefined && { moe_router_topk_scaling_factor: float(scale) }),
    ...(groups && { moe_router_num_groups: groups.count, moe_router_group_topk: groups.chosen }),
  }),
  flags: ({ groups }) => [groups && `--moe-router-num-groups ${groups.count} --moe-router-group-topk ${groups.chosen}`],
  shapes: ({ count, ffnSize, selectionBias }, model) =>
    Object.assign(
      normShapes(MLP_NORM.name, model),
      weightShapes("mlp.router", [count, model.hiddenSize], model.bias === "all"),
      selectionBias ? { "mlp.router.expert_bias": [count] } : {},
      ...Array.from({ length: count }, (_, expert) => mlpShapes(`mlp.experts.local_experts.${expert}`, ffnSize, model)),
    ),
};
