import type { Block } from "./block.ts";
import { mlpModules } from "./mlp.ts";
import { REPLICATED } from "./module.ts";

/** An MLP that every token goes through, beside the routed experts. */
export const sharedExperts: Block = {
  name: "sharedExperts",
  modules: [
    { name: "mlp.shared_experts", parameters: { gate_weight: REPLICATED } },
    ...mlpModules("mlp.shared_experts"),
  ],
};
