import type { Block } from "./block.ts";
import { experts, readExpertLayers } from "./experts.ts";
import { mlpModules, mlpShapes } from "./mlp.ts";
import { REPLICATED } from "./module.ts";

export interface SharedExperts {
  /** Of all of them together. */
  readonly ffnSize: number;
  /** Whether a sigmoid gate scales their output. */
  readonly gated: boolean;
}

const SHARED = "mlp.shared_experts";

/** An MLP that every token goes through, beside the routed experts. */
export const sharedExperts: Block<SharedExperts> = {
  name: "sharedExperts",
  symbol: experts.symbol,
  modules: [{ name: SHARED, parameters: { gate_weight: REPLICATED } }, ...mlpModules(SHARED)],
  readArgs(args, count) {
    const ffnSize = args.optionalSize("moe_shared_expert_intermediate_size");
    if (!ffnSize || !args.get("num_experts")) return undefined;
    args.expect({ moe_shared_expert_glu_interleave_size: null });
    return { ffnSize, gated: args.flag("moe_shared_expert_gate"), layers: readExpertLayers(args, count) };
  },
  writeArgs: ({ ffnSize, gated }) => ({ moe_shared_expert_intermediate_size: ffnSize, moe_shared_expert_gate: gated }),
  flags: ({ gated }) => [gated && "--moe-shared-expert-gate"],
  shapes: ({ ffnSize, gated }, model) => ({
    ...(gated && { [`${SHARED}.gate_weight`]: [1, model.hiddenSize] }),
    ...mlpShapes(SHARED, ffnSize, model),
  }),
};
