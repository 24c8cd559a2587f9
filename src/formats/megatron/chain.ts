// The chain of optimizers that Megatron builds for a layout. Saved state must have the same shape to load.
import { dict, float, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import type { Report } from "../../state/report.ts";
import type { OptimizerSettings } from "../../state/snapshot.ts";
import type { Args } from "./args.ts";
import { assignToGroups, type GroupMember, isDecayed, matrixGroupTest } from "./groups.ts";

/** One optimizer of the chain. */
export interface Link {
  /** Whether it keeps flat buffers, rather than whole parameters. */
  readonly distributed: boolean;
  readonly groups: readonly PyDict[];
  /** The parameters it updates. */
  readonly names: ReadonlySet<string>;
  /** Set where each parameter's state counts steps, as torch's Adam does. */
  readonly stepOfParameters?: number;
}

/** Dense and expert parameters get a link each, as do Muon's and Adam's. A layer-wise link takes both kinds. */
export function buildChain(
  groups: readonly PyDict[],
  members: readonly GroupMember[],
  step: number,
  args: Args,
): Link[] {
  const isForMatrices = matrixGroupTest(groups);
  const links = new Map<string, Link & { groups: PyDict[]; names: Set<string> }>();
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
      const link = links.get(key) ?? { distributed, groups: [], names: new Set(), stepOfParameters };
      links.set(key, link);
      link.groups.push(new Map(options).set("is_expert_parallel", expertParallel));
      for (const { name } of taken) link.names.add(name);
    }
  }
  return [...links.values()];
}

/** Groups with every field by which Megatron matches them to its own. */
export function megatronGroups(
  { groups }: OptimizerSettings,
  members: readonly GroupMember[],
  args: Args,
  report: Report,
): PyDict[] {
  const isNative = groups.every(({ options }) => options.has("wd_mult"));
  return (isNative ? groups.map(({ options }) => options) : regroup(groups, members, args, report)).map((options) => {
    const defaults = dict({
      lr_mult: float(1),
      is_decoupled_lr: false,
      max_lr: args.get("lr") ?? options.get("initial_lr") ?? options.get("lr") ?? null,
      min_lr: args.get("min_lr") ?? float(0),
    });
    return new Map([...options, ...[...defaults].filter(([key]) => !options.has(key))]);
  });
}

/** Megatron has one group with weight decay and one without, whatever another framework had. */
function regroup(
  groups: OptimizerSettings["groups"],
  members: readonly GroupMember[],
  args: Args,
  report: Report,
): PyDict[] {
  const optionsOf = new Map(groups.flatMap(({ parameters, options }) => parameters.map((name) => [name, options])));
  const base = optionsOf.get(members.find((member) => isDecayed(member, args))?.name ?? "") ?? groups[0].options;
  const differs = (member: GroupMember): boolean => {
    const own = optionsOf.get(member.name) ?? base;
    const decay = isDecayed(member, args) ? numberOf(base.get("weight_decay")) : 0;
    return (
      (numberOf(own.get("weight_decay")) ?? 0) !== (decay ?? 0) || numberOf(own.get("lr")) !== numberOf(base.get("lr"))
    );
  };
  const changed = members.filter(differs);
  if (changed.length > 0) {
    report.warn(
      `Megatron has one learning rate, and decays no norms or biases: that changes the settings of ` +
        `${changed.length} parameters, such as ${changed[0].name}`,
    );
  }
  if (!base.has("betas") || base.get("amsgrad") === true) {
    throw new RestitchError("unsupported", "of other frameworks' optimizers, only Adam can be handed to Megatron", {
      hint: "Pass --weights-only to go without the optimizer state",
    });
  }
  if (base.get("decoupled_weight_decay") === false && numberOf(base.get("weight_decay")))
    report.warn("the source's Adam added weight decay to the gradient, and Megatron's decouples it as AdamW does");
  const group = (changes: Record<string, PyValue>): PyDict =>
    new Map([...base, ...dict({ bias_correction: true, ...changes })]);
  return [group({ wd_mult: float(1) }), group({ wd_mult: float(0), weight_decay: float(0) })];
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
