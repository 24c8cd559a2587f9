// Megatron-FSDP's `fsdp_dtensor` format: plain DCP under the modules' own names, with float32 weights and no masters.
import { getOrInsert } from "../../collections.ts";
import { dict, float, numberOf, type PyDict, type PyValue, tuple } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { nest } from "../../state/tree.ts";
import type { Place } from "../../storage/place.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { mixedSteps } from "../mixed-steps.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { Args } from "./args.ts";
import { readBridgeContext } from "./bridge.ts";
import { type FoundOptimizer, logicalView } from "./logical.ts";
import { countStacks, expertOf, ungroupExpert } from "./names.ts";
import { toLogical } from "./read-dist.ts";

const WEIGHT = /^model\d*\.(?:module\.)+(.+)$/;
/** Matches what is kept, its parameter, and its own name. Each of several chained optimizers has a number. */
const OF_PARAMETER = /^optimizer\.(?:\d+\.)?(state|param_to_group_meta)\.(?:module\.)*(.+)\.([^.]+)$/;

/** `dcp` is the folder as it is stored. Nothing, if Megatron wrote it in another format. */
export async function readFsdpDtensor(
  dcp: Snapshot,
  folder: Place,
  listing: Listing,
  { weightsOnly }: ReadOptions,
): Promise<Snapshot | undefined> {
  const stored = dcp.entries.find(({ name }) => name === "args");
  if (stored?.damage) throw stored.damage;
  const context = stored ? undefined : await readBridgeContext(folder, listing);
  const args = context?.args ?? new Args(stored?.value);
  if (!context && args.get("ckpt_format") !== "fsdp_dtensor") return undefined;

  const model = dcp.entries.filter(isTensorEntry).filter(({ name }) => WEIGHT.test(name));
  const tensors = new Map(model.map(({ name, value }) => [ungrouped(name.replace(WEIGHT, "$1")), value]));
  assertGlobal(tensors, args);
  const weights = toLogical(tensors, args);
  const optimizer = dcp.entries.filter(({ name }) => name.startsWith("optimizer."));
  assertOneStep(optimizer);
  const taken = new Set([stored, ...model, ...optimizer]);
  const found = {
    args,
    weights,
    common: new Map(),
    others: dcp.entries.filter((entry) => !taken.has(entry)),
    readOptimizer: optimizer.length > 0 ? async () => findOptimizer(optimizer, weights, args) : undefined,
  };
  const view = await logicalView(found, folder.path, weightsOnly);
  return {
    ...dcp,
    ...view,
    format: "megatron-fsdp",
    naming: "megatron",
    sideFiles: new Map([...(context?.modelFiles ?? []), ...dcp.sideFiles]),
    warnings: [...(context?.warnings ?? []), ...(view.warnings ?? [])],
  };
}

/** An expert's gate is `linear_fc1.weight3_w`, and its up projection `linear_fc1.weight3_v`. */
function ungrouped(name: string): string {
  const half = /_[wv]$/.exec(name)?.[0] ?? "";
  return ungroupExpert(name.slice(0, name.length - half.length)) + half;
}

/** Megatron-FSDP numbers layers within a stage, and undoes the interleaving of TP ranks' sections only for SwiGLU. */
function assertGlobal(tensors: ReadonlyMap<string, Tensor>, args: Args): void {
  const { tp, etp, pp } = args.degrees;
  const layers = countStacks(tensors.keys()).get("decoder")?.layers ?? 0;
  if (pp > 1 && layers !== args.number("num_layers")) {
    const reason = "Megatron-FSDP stored the layers of its pipeline stages under the same names";
    throw new RestitchError("unsupported", reason);
  }
  for (const [name, { shape }] of tensors) {
    const down = name.endsWith("linear_fc1.weight") ? tensors.get(name.replace(/1\.weight$/, "2.weight")) : undefined;
    const hasSections = /\.(in_proj\.weight|conv1d[._]weight)$/.test(name) || shape[0] === 2 * (down?.shape[1] ?? -1);
    if (!hasSections || (expertOf(name) === undefined ? tp : etp) === 1) continue;
    const reason = "Megatron-FSDP stored its sections interleaved by tensor-parallel rank, which cannot be read";
    throw new RestitchError("unsupported", reason, { tensor: name });
  }
}

/** Each parameter has a copy of its group's step, and DCP spreads those over the ranks' files. */
function assertOneStep(optimizer: readonly Entry[]): void {
  const steps = optimizer.filter(({ name, value }) => name.endsWith(".step") && numberOf(value));
  const [first, other] = [steps[0], steps.find(({ value }) => numberOf(value) !== numberOf(steps[0].value))];
  if (other) throw mixedSteps(`${first.name} is ${numberOf(first.value)}, and ${other.name} ${numberOf(other.value)}`);
}

function findOptimizer(entries: readonly Entry[], weights: ReadonlyMap<string, Tensor>, args: Args): FoundOptimizer {
  const stored = new Map<string, Map<string, Tensor>>();
  const groups = new Map<string, PyDict>();
  const saved: PyValue[] = [];
  const rest: Entry[] = [];
  for (const entry of entries) {
    if (entry.damage) throw entry.damage;
    const { name, value } = entry;
    const [, kind, parameter, key] = OF_PARAMETER.exec(name) ?? [];
    if (kind === "param_to_group_meta") getOrInsert(groups, parameter, () => new Map()).set(key, value);
    else if (kind === undefined) rest.push(entry);
    else if (key === "step") saved.push(dict({ param_groups: [], state: dict({ common_step: value }) }));
    else if (value instanceof Tensor) getOrInsert(stored, key, () => new Map()).set(ungrouped(parameter), value);
    else throw new RestitchError("unsupported", "it is not a tensor", { tensor: name });
  }
  saved.push(
    dict({ param_groups: [...groups.values()].flatMap((group) => withAdamOptions(group, args)) }),
    ...(rest.length > 0 ? [nest(rest)] : []),
  );
  const states = new Map(Array.from(stored, ([state, tensors]) => [state, toLogical(tensors, args, weights)]));
  const stray = [...states.values()].flatMap((tensors) => [...tensors.keys()]).find((name) => !weights.has(name));
  if (stray) throw new RestitchError("unsupported", "it has optimizer state, and no weight", { tensor: stray });
  return { states, saved, hasFp8: false };
}

/** A group that was saved without its options stands for the two that Megatron makes from `args`: with decay, and without. */
function withAdamOptions(group: PyDict, args: Args): PyDict[] {
  const [beta1, beta2, eps, decay] = ["adam_beta1", "adam_beta2", "adam_eps", "weight_decay"].map((it) =>
    args.number(it),
  );
  if (group.has("wd_mult") || args.get("optimizer") !== "adam") return [group];
  if (beta1 === undefined || beta2 === undefined || eps === undefined || decay === undefined) return [group];
  const shared = { betas: tuple(float(beta1), float(beta2)), eps: float(eps) };
  return [1, 0].map(
    (factor) =>
      new Map([...dict({ ...shared, wd_mult: float(factor), weight_decay: float(factor * decay) }), ...group]),
  );
}
