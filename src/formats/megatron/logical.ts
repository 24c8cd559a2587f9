// From what a reader found to the logical view, with checks that optimizer state got the right names.

import { dict, itemsOf, lookup, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import type { ValueCheck } from "../../state/checks.ts";
import { type Entry, entryAt, weightAt } from "../../state/entry.ts";
import { MASTER } from "../../state/optimizer.ts";
import { stateEntry } from "../../state/resumable.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import { formatShape, sameShape } from "../../tensor/box.ts";
import { isFloat } from "../../tensor/dtype.ts";
import { cast, Tensor } from "../../tensor/tensor.ts";
import { agreedStep } from "../rank-files.ts";
import type { Args } from "./args.ts";
import { isQuantizable } from "./buffers.ts";
import { assignToGroups, dictsWith, groupsIn, mergeGroups } from "./groups.ts";
import { Modules, withoutOptimizer } from "./modules.ts";

/** In place of a master, a precision-aware optimizer may keep only the 16 bits that the bfloat16 weight lacks. */
export const MASTER_REMAINDER = "param_remainder";

/** Stands for optimizer state that was saved and is not read. */
export const UNREAD_OPTIMIZER = entryAt(["optimizer"], "not read", { kind: "optimizer" });

export interface FoundOptimizer {
  /** Global tensors, by the name of the state and then of the parameter. */
  readonly states: ReadonlyMap<string, ReadonlyMap<string, Tensor>>;
  /** What the optimizers saved besides: groups, steps and the loss scaler. */
  readonly saved: readonly PyValue[];
  /** Whether some weights were kept in FP8, so that the saved ones are not their masters rounded. */
  readonly hasFp8: boolean;
}

export interface FoundModel {
  readonly args: Args;
  readonly weights: ReadonlyMap<string, Tensor>;
  /** The iteration, the scheduler and whatever else all ranks share. */
  readonly common: PyDict;
  /** Per-rank and per-module state, under its logical names. */
  readonly others: readonly Entry[];
  /** Absent if no optimizer was saved. If it fails, the weights can still be read. */
  readonly readOptimizer?: () => Promise<FoundOptimizer>;
}

type View = Pick<Snapshot, "entries" | "optimizer" | "checks" | "warnings">;

export async function logicalView(found: FoundModel, origin: string, weightsOnly = false): Promise<View> {
  const { weights, common, readOptimizer } = found;
  const modules = new Modules(weights, found.args);
  const embedding = weights.get(modules.embedding);
  const args = found.args.withDefaults({
    num_layers: modules.layers,
    ...(embedding && {
      padded_vocab_size: embedding.shape[0],
      hidden_size: embedding.shape[1],
      untie_embeddings_and_output_weights: weights.has(modules.outputLayer),
    }),
  });
  const names = modules.inRegistrationOrder();
  const shared = [...common].filter(([key]) => key !== "args" && key !== "optimizer");
  const others = [entryAt(["args"], args.toNamespace()), ...(shared.length > 0 ? flatten(new Map(shared)) : [])];
  const entries: Entry[] = [
    ...names.map((name) => weightAt(name, weights.get(name) as Tensor)),
    ...[...others, ...found.others].map((entry): Entry => ({ ...entry, role: { kind: "other" } })),
  ];
  if (!readOptimizer) return { entries };
  if (weightsOnly) return { entries: [...entries, UNREAD_OPTIMIZER] };
  try {
    const view = await optimizerView(await readOptimizer(), names, weights, args, origin);
    return { ...view, entries: [...entries, ...view.entries] };
  } catch (error) {
    if (!(error instanceof RestitchError) || error.code === "io") throw error;
    const failure = new RestitchError(error.code, `the optimizer state cannot be read: ${error.reason}`, {
      file: error.file ?? origin,
      tensor: error.tensor,
      hint: withoutOptimizer(),
    });
    const checks = [{ guards: [UNREAD_OPTIMIZER.name], failure: () => failure }];
    return { entries: [...entries, UNREAD_OPTIMIZER], checks, warnings: [failure.message] };
  }
}

async function optimizerView(
  { states, saved, hasFp8 }: FoundOptimizer,
  names: readonly string[],
  weights: ReadonlyMap<string, Tensor>,
  args: Args,
  origin: string,
): Promise<View> {
  const entries: Entry[] = [];
  const checks: ValueCheck[] = [];
  const members: { name: string; shape: Tensor["shape"] }[] = [];
  let unproven = 0;
  for (const name of names) {
    const weight = weights.get(name) as Tensor;
    const found = new Map<string, Tensor>();
    for (const [state, all] of states) {
      const tensor = all.get(name);
      if (tensor) found.set(state === MASTER && !isFloat(tensor.dtype) ? MASTER_REMAINDER : state, tensor);
    }
    if (found.size === 0) continue;
    // A plain optimizer updates a float32 weight itself, and saves no copy.
    const master = found.get(MASTER) ?? (weight.dtype === "float32" ? weight : undefined);
    const own = Array.from(master ? new Map([[MASTER, master], ...found]) : found, ([state, tensor]) => {
      if (!sameShape(tensor.shape, weight.shape)) {
        const reason = `its ${state} has shape ${formatShape(tensor.shape)}, not ${formatShape(weight.shape)}`;
        throw new RestitchError("damaged", reason, { tensor: name });
      }
      return stateEntry(name, state, tensor);
    });
    entries.push(...own);
    members.push({ name, shape: weight.shape });
    if (master === weight) continue;
    if (master?.dtype !== "float32" || !isFloat(weight.dtype) || (hasFp8 && isQuantizable(name, args))) unproven++;
    else checks.push(namingCheck(name, master, weight, own, origin));
  }

  const options = mergeGroups(saved.flatMap(groupsIn));
  const groups = assignToGroups(members, options, args).map((own, index) => ({
    parameters: own.map(({ name }) => name),
    options: options[index],
  }));
  const step = await findStep(saved);
  const scaler = saved.flatMap((state) => dictsWith("grad_scaler", state))[0]?.get("grad_scaler");
  const stored = groups.map((group): PyDict => new Map([...group.options, ["params", group.parameters]]));
  const rest = flatten(dict({ param_groups: stored, ...(step !== undefined && { step }) }), ["optimizer"]);
  if (scaler) rest.push(entryAt(["optimizer", "grad_scaler"], scaler));
  for (const entry of rest) entries.push({ ...entry, role: { kind: "optimizer" } });
  const warning = `${unproven} weights are FP8 or have no float32 master, so only the lengths of their optimizer state can be checked`;
  return { entries, checks, optimizer: { step, groups }, warnings: unproven > 0 ? [warning] : [] };
}

function namingCheck(name: string, master: Tensor, weight: Tensor, own: readonly Entry[], file: string): ValueCheck {
  const failure = (where: string): RestitchError => {
    const evidence = `the master weight, rounded to ${weight.dtype}, differs from the stored weight ${where}`;
    const reason = `its optimizer state is shifted, misnamed or damaged: ${evidence}`;
    return new RestitchError("damaged", reason, { file, tensor: name, hint: withoutOptimizer() });
  };
  return { guards: own.map((entry) => entry.name), equal: [cast(master, weight.dtype), weight], failure };
}

/** FusedAdam and the distributed optimizer count in each group that has parameters, and torch's Adam in each parameter. */
function findStep(saved: readonly PyValue[]): Promise<number | undefined> {
  const inStates = saved
    .flatMap((optimizer) => dictsWith("param_groups", optimizer))
    .map((inner) => lookup(inner, "state", "common_step") ?? lookup(inner, "state", 0, "step"));
  const inGroups = saved
    .flatMap(groupsIn)
    .filter((group) => itemsOf(group.get("params"))?.length !== 0)
    .map((group) => group.get("step"));
  return agreedStep(inStates.some(Boolean) ? inStates : inGroups);
}

/** The entry for one rank's random number generators. */
export function rngName({ tp, pp, ep }: { tp: number; pp: number; ep?: number }): string[] {
  return ["rng_state", `tp${tp}_pp${pp}${ep ? `_ep${ep}` : ""}`];
}

/** Whether a module's `_extra_state` holds anything, as it does under FP8. */
export function holdsExtraState(value: PyValue): boolean {
  return value !== null && !(value instanceof Tensor && value.count === 0);
}
