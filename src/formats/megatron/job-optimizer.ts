// A snapshot's optimizer, from any framework, as Megatron would hold it in the layout to be written.

import { groupBy } from "../../collections.ts";
import { numberOf, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { flagOf } from "../../models/blocks/block.ts";
import { freezingArg } from "../../models/blocks/vision.ts";
import { option } from "../../option-names.ts";
import { isTensorEntry } from "../../state/entry.ts";
import { MASTER, type Parameter, readOptimizerSettings } from "../../state/optimizer.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { formatShape, sameShape } from "../../tensor/box.ts";
import { assertCovered } from "../../tensor/cover.ts";
import { cast, type Tensor } from "../../tensor/tensor.ts";
import type { WriteContext } from "../writer.ts";
import type { Args } from "./args.ts";
import { buildChain, type ChainedOptimizer, withGroupDefaults } from "./chain.ts";
import { isTrained } from "./descriptions.ts";
import { regroupAdam } from "./foreign-adam.ts";
import { MASTER_REMAINDER } from "./logical.ts";
import { withoutOptimizer } from "./modules.ts";
import { expertOf } from "./names.ts";
import { keepsExpertsApart } from "./shards.ts";

export interface JobOptimizer {
  readonly chain: readonly ChainedOptimizer[];
  /** Global tensors, by parameter and then by state. Every parameter has a master. */
  readonly states: ReadonlyMap<string, ReadonlyMap<string, Tensor>>;
  readonly step: number;
  /** The loss scaler of a float16 job. */
  readonly scaler: PyValue | undefined;
  /** The args that tell its groups apart, where the source has none, and those that say what is frozen. */
  readonly changedArgs: Record<string, PyValue>;
  /** What a job must be started with to load it. */
  readonly flags: readonly string[];
}

interface OptimizerSource {
  readonly snapshot: Snapshot;
  /** Under the names to be written. */
  readonly parameters: ReadonlyMap<string, Parameter>;
  readonly args: Args;
  /** Pads a tensor in a parameter's shape as the parameter is padded. */
  fit(name: string, tensor: Tensor): Tensor;
}

export async function takeOptimizer(source: OptimizerSource, context: WriteContext): Promise<JobOptimizer | undefined> {
  const { snapshot, parameters, args } = source;
  const { report } = context;
  const states = new Map<string, Map<string, Tensor>>();
  for (const [name, parameter] of parameters)
    if (parameter.rounded || parameter.state.size > 0) states.set(name, statesOf(name, parameter, source));
  for (const entry of snapshot.entries) {
    if (entry.role?.kind !== "optimizer") continue;
    if (states.size === 0) report.omit(entry, "the optimizer has no state by parameter");
    else if (isTensorEntry(entry) && (entry.role.state ?? "step") === "step" && entry.value.count === 1)
      report.omit(entry, "Megatron keeps one step for all parameters");
  }
  if (states.size === 0) return undefined;

  const settings = await readOptimizerSettings(snapshot, context.reading);
  const stored = (name: string): PyValue | undefined => snapshot.entries.find((entry) => entry.name === name)?.value;
  const step = settings?.step ?? numberOf(stored("iteration"));
  if (!settings?.groups.length || step === undefined)
    throw new RestitchError("invalid", "its optimizer has no groups, or no one step", { hint: withoutOptimizer() });
  const frozen = [...parameters.keys()].filter((name) => isTrained(name) && !states.has(name));
  if (frozen.length > 0)
    report.warn(`${frozen.length} parameters, such as ${frozen[0]}, have no optimizer state: the job must freeze them`);

  const members = Array.from(states, ([name, own]) => ({
    name,
    shape: (own.get(MASTER) as Tensor).shape,
    states: [...own.keys()],
    expertParallel: expertOf(name) !== undefined && keepsExpertsApart(args.degrees),
  }));
  const stated = settings.groups.map(({ options }) => options);
  const isNative = stated.every((options) => options.has("wd_mult"));
  const { groups, decoupledRate } = isNative ? { groups: stated } : regroupAdam(settings, members, args, report);
  const changedArgs: Record<string, PyValue> = decoupledRate === undefined ? {} : { decoupled_lr: decoupledRate };
  for (const [arg, names] of groupBy([...parameters.keys()], freezingArg)) {
    const isFrozen = !names.some((name) => states.has(name));
    if (arg && isFrozen !== args.flag(arg)) changedArgs[arg] = isFrozen;
  }
  const chain = buildChain(withGroupDefaults(groups, args), members, step, args.with(changedArgs));
  for (const each of chain) assertAlike(each, states);
  if (chain[0].distributed && args.get("ckpt_format") === "torch" && !args.flag("bf16") && !args.flag("fp16")) {
    const reason = "Megatron 0.19 fails to load a float32 model's distrib_optim.pt";
    const hint = `Pass ${option("dtype", "bfloat16")}, or ${option("to", "megatron")}`;
    // The Megatron that wrote such a file may be one that loads it.
    if (snapshot.format === "megatron-torch") report.warn(`${reason}. ${hint}`);
    else report.refuseUnlessAllowed("unloadable", reason, { hint });
  }
  const flags = [...flagsFor(chain, args), ...(decoupledRate ? [`--decoupled-lr ${numberOf(decoupledRate)}`] : [])];
  return { chain, states, step, scaler: stored("optimizer.grad_scaler"), changedArgs, flags };
}

function statesOf(name: string, { weight, state }: Parameter, { args, fit }: OptimizerSource): Map<string, Tensor> {
  const states = new Map<string, Tensor>();
  for (const [key, entry] of [[MASTER, weight] as const, ...state]) {
    if (key === "step") continue;
    if (!isTensorEntry(entry) || !sameShape(entry.value.shape, weight.value.shape)) {
      const reason = `Megatron holds only state in the shape of its parameter, ${formatShape(weight.value.shape)}`;
      throw new RestitchError("unsupported", reason, { tensor: entry.name, hint: withoutOptimizer() });
    }
    assertCovered(entry.value, entry.name);
    const value = args.flag("use_precision_aware_optimizer") ? entry.value : cast(entry.value, "float32");
    states.set(key === MASTER_REMAINDER ? MASTER : key, fit(name, value));
  }
  return states;
}

/** An optimizer keeps the same states for each of its parameters. */
function assertAlike({ names, groups }: ChainedOptimizer, states: JobOptimizer["states"]): void {
  const wanted = new Set([...names].flatMap((name) => [...(states.get(name)?.keys() ?? [])]));
  if (groups[0].has("betas") && wanted.has("exp_avg_sq")) wanted.add("exp_avg");
  for (const name of names) {
    const missing = [...wanted].find((state) => !states.get(name)?.has(state));
    if (missing) throw new RestitchError("invalid", `it has no ${missing}`, { tensor: name, hint: withoutOptimizer() });
  }
}

function flagsFor(chain: readonly ChainedOptimizer[], args: Args): string[] {
  const [group] = chain[0].groups;
  // Megatron's scheduler sets these from its flags at every step, whatever the loaded groups say.
  const scheduled =
    args.get("lr") === undefined ? { lr: "max_lr", "min-lr": "min_lr", "weight-decay": "weight_decay" } : {};
  const rates = Object.entries(scheduled).map(([flag, key]) => `--${flag} ${numberOf(group.get(key)) ?? 0}`);
  const isPerRank = args.get("ckpt_format") === "torch";
  if (args.isLayerWise) return isPerRank ? [...rates, `(on ${args.degrees.dp} data-parallel ranks)`] : rates;
  if (!chain[0].distributed) return rates;
  // A per-rank file records the buckets' alignment gaps, so the job must make the same buckets.
  const bucketing = ["ddp_bucket_size", "ddp_num_buckets"]
    .filter((name) => args.get(name) !== undefined)
    .map((name) => `${flagOf(name)} ${args.number(name)}`);
  const hasBuckets = isPerRank && args.flag("overlap_grad_reduce");
  return ["--use-distributed-optimizer", ...(hasBuckets ? ["--overlap-grad-reduce", ...bucketing] : []), ...rates];
}
