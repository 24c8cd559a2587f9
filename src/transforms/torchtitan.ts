// What torchtitan's checkpoints have besides names: weights at the top level, a flat optimizer, and the trainer's state.
import { numberOf, type PyValue } from "../encodings/pickle/values.ts";
import { firstDifference } from "../engine/compare.ts";
import { Args } from "../formats/megatron/args.ts";
import type { Architecture } from "../models/architecture.ts";
import { settingsOf } from "../models/blocks/block.ts";
import { experts } from "../models/blocks/experts.ts";
import { fuseQkv, surplusRouterBiases } from "../models/families/torchtitan.ts";
import type { TorchtitanRelease } from "../models/naming.ts";
import { modelWeights } from "../models/weights.ts";
import { type CompiledRule, compileOptional, reversed } from "../rules/compile.ts";
import { runRules } from "../rules/run.ts";
import { type Entry, entryAt } from "../state/entry.ts";
import { readOptimizerSettings } from "../state/optimizer.ts";
import { resumable } from "../state/resumable.ts";
import { isWeight, parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { zeros } from "../storage/zeros.ts";
import { rewriteModel } from "./rename-transformers.ts";
import type { RewriteContext } from "./rewrite.ts";

/** From a saved state to the model's own parameters, which the family's rules know. */
export async function fromTorchtitan(
  snapshot: Snapshot,
  model: Architecture,
  release: TorchtitanRelease,
  context: RewriteContext,
): Promise<Snapshot> {
  const { report, reading } = context;
  const weights = modelWeights(snapshot);
  const biases = surplusRouterBiases(model, release).flatMap((name) => weights.get(name) ?? []);
  for (const { name, value } of biases) {
    if (!(await firstDifference({ name, tensor: value }, { name, tensor: zeros(value.dtype, value.shape) }, reading)))
      continue;
    const reason = "torchtitan's router adds this trained bias, which the family lacks, so other experts may be chosen";
    report.refuseUnlessAllowed("architecture", reason, { tensor: name });
    break;
  }
  const surplus = new Set<Entry>(biases);
  const entries = report.keep(snapshot.entries, (entry) => surplus.has(entry) && "the family's router has no bias");
  const kept = { ...snapshot, entries };
  return release === "0.3" ? rewriteQkv(kept, compileOptional([fuseQkv(model)]), context) : kept;
}

/** The inverse. With `resumes`, the state is also arranged as torchtitan's checkpoint manager loads it. */
export async function toTorchtitan(
  snapshot: Snapshot,
  model: Architecture,
  release: TorchtitanRelease,
  resumes: boolean,
  context: RewriteContext,
): Promise<Snapshot> {
  let result = resumes ? await arranged(snapshot, release, context) : snapshot;
  if (release === "0.3") result = await rewriteQkv(result, reversed(compileOptional([fuseQkv(model)])), context);
  // From 0.4, only families that have such a bias do.
  if (release === "0.4") return result;
  const zero = zeros("float32", [settingsOf(model, experts)?.count ?? 0]);
  const { path } = result.entries.find((it) => isWeight(it) && parameterOf(it).endsWith("norm.weight")) as Entry;
  const biases = surplusRouterBiases(model, release).map((parameter) =>
    entryAt([...path.slice(0, -1), parameter], zero, { kind: "weight", parameter }),
  );
  return { ...result, entries: [...result.entries, ...biases] };
}

/** 0.3 saves the weights of a fused QKV apart, and its optimizer state whole. */
async function rewriteQkv(snapshot: Snapshot, rules: CompiledRule[], context: RewriteContext): Promise<Snapshot> {
  const isFusedState = ({ name, role }: Entry): boolean => role?.kind === "optimizer" && name.includes(".wqkv.");
  const rest = { ...snapshot, entries: snapshot.entries.filter((it) => !isFusedState(it)), optimizer: undefined };
  const { entries } = await rewriteModel(rest, context, (parameters, effects) => runRules(rules, parameters, effects));
  return { ...snapshot, entries: [...entries, ...snapshot.entries.filter(isFusedState)] };
}

async function arranged(snapshot: Snapshot, release: TorchtitanRelease, context: RewriteContext): Promise<Snapshot> {
  const { report, reading } = context;
  const settings = (await readOptimizerSettings(snapshot, reading)) ?? { groups: [] };
  const restated = resumable(snapshot, settings, report);
  // With the options that torch's own optimizer has, and without the groups that have no parameter.
  const stored = await readOptimizerSettings({ ...restated, optimizer: undefined }, reading);
  const groups = stored?.groups.filter(({ parameters }) => parameters.length > 0) ?? [];
  const entries = restated.entries.flatMap((entry): Entry[] => {
    if (entry.role?.kind === "weight") return [entryAt([entry.role.parameter], entry.value, entry.role)];
    return entry.role?.kind === "optimizer" && !entry.role.state ? [] : [entry];
  });
  if (groups.length === 0) return { ...restated, entries };

  for (const { parameters, options } of groups) {
    options.set("initial_lr", options.get("initial_lr") ?? options.get("max_lr") ?? options.get("lr") ?? null);
    // They replace the job's own choice, which by default is the fused kernel.
    if (options.get("fused") === null && options.get("foreach") === null)
      options.set("fused", true).set("foreach", false);
    for (const parameter of parameters) {
      for (const [key, value] of options)
        entries.push(entryAt(["optimizer", `param_groups.${parameter}.${key}`], value, { kind: "optimizer" }));
    }
  }
  const distinct = (key: string): number => new Set(groups.map(({ options }) => numberOf(options.get(key)))).size;
  if (distinct("lr") > 1 || distinct("weight_decay") > 1) {
    report.warn(
      "the parameters differ in learning rate or weight decay, and torchtitan gives all in one of its own groups " +
        "the settings of the first",
    );
  }
  const names = new Set(entries.map(({ name }) => name));
  if (![...names].some((name) => name.startsWith("dataloader.")))
    report.warn("it has no data position of torchtitan's: name dataloader in the checkpointer's exclude_from_loading");
  const progress = progressOf(snapshot, settings.step ?? 0, groups[0].options, release);
  return { ...restated, entries: [...entries, ...progress.filter(({ name }) => !names.has(name))] };
}

/** The trainer's counters and its scheduler's. 0.2 loads every attribute of torch's `LambdaLR`. */
function progressOf(
  { entries }: Snapshot,
  step: number,
  options: ReadonlyMap<PyValue, PyValue>,
  release: TorchtitanRelease,
): Entry[] {
  const args = new Args(entries.find(({ name }) => name === "args")?.value);
  const tokens = (args.number("consumed_train_samples") ?? 0) * (args.number("seq_length") ?? 0);
  const lambdaLr = {
    base_lrs: [options.get("initial_lr") ?? null],
    _last_lr: [options.get("lr") ?? null],
    _step_count: step + 1,
    _is_initial: false,
    _get_lr_called_within_step: false,
    lr_lambdas: [null],
  };
  const states: Record<string, Record<string, PyValue>> = {
    train_state: { step, ntokens_seen: tokens },
    lr_scheduler: { last_epoch: step, ...(release === "0.2" && lambdaLr) },
  };
  return Object.entries(states).flatMap(([owner, state]) =>
    Object.entries(state).map(([key, value]) => entryAt([owner, key], value, { kind: "other" })),
  );
}
