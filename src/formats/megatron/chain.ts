// The chain of optimizers that Megatron builds for a layout. Saved state must have the same shape to load.
import { dict, float, numberOf, type PyDict } from "../../encodings/pickle/values.ts";
import type { Args } from "./args.ts";
import { assignToGroups, type GroupMember, matrixGroupTest } from "./groups.ts";

/** One optimizer of the chain. */
export interface ChainedOptimizer {
  /** Whether it keeps flat buffers, rather than entire parameters. */
  readonly distributed: boolean;
  readonly groups: readonly PyDict[];
  /** The parameters it updates. */
  readonly names: ReadonlySet<string>;
  /** Set where each parameter's state counts steps, as torch's Adam does. */
  readonly stepOfParameters?: number;
}

/** Dense and expert parameters get an optimizer each, as do Muon's and Adam's. A layer-wise one takes both kinds. */
export function buildChain(
  groups: readonly PyDict[],
  members: readonly GroupMember[],
  step: number,
  args: Args,
): ChainedOptimizer[] {
  const isForMatrices = matrixGroupTest(groups);
  const optimizers = new Map<string, ChainedOptimizer & { groups: PyDict[]; names: Set<string> }>();
  for (const [index, own] of assignToGroups(members, groups, args).entries()) {
    const options = new Map(groups[index]);
    const matrices = isForMatrices(options);
    const distributed =
      !matrices && args.flag(args.isLayerWise ? "use_layer_wise_param_layout" : "use_distributed_optimizer");
    // FusedAdam, which alone has `bias_correction`, counts steps in its groups.
    const countsInGroups = distributed || options.has("bias_correction");
    if (!countsInGroups) options.delete("step");
    else if (numberOf(options.get("step")) !== step) options.set("step", step);
    const stepOfParameters = !countsInGroups && options.has("betas") ? step : undefined;

    for (const expertParallel of [false, true]) {
      const taken = own.filter((member) => (member.expertParallel ?? false) === expertParallel);
      if (taken.length === 0 && (expertParallel || own.length > 0)) continue;
      const key = `${matrices} ${expertParallel && !args.isLayerWise}`;
      const chainedOptimizer = optimizers.get(key) ?? { distributed, groups: [], names: new Set(), stepOfParameters };
      optimizers.set(key, chainedOptimizer);
      chainedOptimizer.groups.push(new Map(options).set("is_expert_parallel", expertParallel));
      for (const { name } of taken) chainedOptimizer.names.add(name);
    }
  }
  return [...optimizers.values()];
}

/** Groups with every field by which Megatron matches them to its own. */
export function withGroupDefaults(groups: readonly PyDict[], args: Args): PyDict[] {
  return groups.map((options) => {
    const defaults = dict({
      lr_mult: float(1),
      is_decoupled_lr: false,
      max_lr: args.get("lr") ?? options.get("initial_lr") ?? options.get("lr") ?? null,
      min_lr: args.get("min_lr") ?? float(0),
    });
    return new Map([...options, ...[...defaults].filter(([key]) => !options.has(key))]);
  });
}

/** What Megatron must find to load an optimizer, for a source that has no scheduler of Megatron's. */
export function constantSchedule([group]: readonly PyDict[], args: Args): PyDict {
  return dict({
    max_lr: group.get("max_lr") ?? null,
    min_lr: group.get("min_lr") ?? null,
    lr_warmup_steps: 0,
    lr_decay_steps: 1,
    lr_decay_style: "constant",
    num_steps: args.number("consumed_train_samples") ?? 0,
  });
}
