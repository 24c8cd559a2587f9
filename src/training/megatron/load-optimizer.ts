// Plans the load of a distributed or layer-wise optimizer: its state, and the options of its groups.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { lookup, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { DISTRIB_OPTIM_FILE } from "../../formats/megatron/distrib-optim.ts";
import { chainOf, layerWiseFileName } from "../../formats/megatron/indexed-optim.ts";
import { mixedSaves } from "../../formats/mixed-steps.ts";
import { option } from "../../option-names.ts";
import type { LoadSettings } from "../load/options.ts";
import type { Move } from "../reshard/move.ts";
import { planOnRoot } from "../root.ts";
import type { ValueLeaf } from "../state/leaves.ts";
import { planDelivery, type StateSides } from "./deliver.ts";
import { groupsOf, statesOfGroups } from "./layer-wise-state.ts";
import { proveNames } from "./naming.ts";
import { chainedOptimizers, type Parts } from "./parts.ts";
import { type OptimizerSource, readDistributed, readLayerWise, type StoredOptimizer } from "./read-optimizer.ts";
import { groupName, SCALER_KEY } from "./save.ts";

export interface OptimizerLoad {
  readonly move: Move;
  /** The options of each group, and what is stored for them. */
  readonly leaves: ValueLeaf[];
  readonly values: Map<string, PyValue>;
  readonly missing: string[];
  readonly unused: string[];
  /** This rank's own. */
  readonly warnings: string[];
}

/** All ranks call it, whether or not they have an optimizer. */
export async function planOptimizerLoad(
  group: ProcessGroup,
  parts: Parts,
  source: OptimizerSource,
  options: LoadSettings,
): Promise<OptimizerLoad> {
  const { grid, folder, modelFile } = source;
  const { stored, warnings } = await group.collectively("reading the optimizer state", async () => {
    const stored = await read(parts, source, options.strict ?? true);
    const warnings = await proveNames(stored?.found ?? [], modelFile, { ...options, origin: folder.path });
    return { stored, warnings };
  });
  const own = { place: grid.place(), steps: stored?.steps ?? [] };
  const steps = await planOnRoot(group, "comparing the optimizer's steps", own, agreeOnSteps);
  const groups = await group.collectively("matching the optimizer's groups", () => {
    const pairs = stored
      ? [...pairGroups(parts, stored.options(steps), folder.path), ...pairScalers(parts, modelFile)]
      : [];
    return { leaves: pairs.map(([leaf]) => leaf), values: new Map(pairs.map(([{ name }, value]) => [name, value])) };
  });
  const sides: StateSides = {
    found: stored?.found ?? [],
    owned: ownedBy(parts),
    placeOf: ({ expertParallel }) => grid.place(expertParallel),
  };
  return { ...groups, warnings, ...(await planDelivery(group, sides, { ...options, origin: folder.parent.path })) };
}

async function read(
  { distributed, layerWise }: Parts,
  source: OptimizerSource,
  strict: boolean,
): Promise<StoredOptimizer | undefined> {
  if (!layerWise && distributed.length === 0) return undefined;
  const name = layerWise ? layerWiseFileName(source.grid.ranksOfFolder()[0].dp) : DISTRIB_OPTIM_FILE;
  if (await source.folder.child(name).stat())
    return layerWise ? readLayerWise(layerWise, source) : readDistributed(distributed, source);
  if (!strict) return undefined;
  throw new RestitchError("not-found", `it has no ${name} to fill the optimizer from`, {
    file: source.folder.path,
    hint: `Leave the optimizer out of the state, or pass ${option("finetune", true)}`,
  });
}

function ownedBy({ distributed, layerWise }: Parts): StateSides["owned"] {
  if (!layerWise)
    return distributed.flatMap(({ owned, options }) => owned.map((it) => ({ ...it, types: options.states })));
  const states = statesOfGroups(layerWise);
  const types = new Map(groupsOf(layerWise).flatMap(({ params }, at) => params.map((it) => [it, states[at]])));
  return layerWise.owned.map((it) => ({ ...it, types: types.get(it.parameter) ?? {} }));
}

/** For each rank, the step of each group among the files of its data-parallel group. */
function agreeOnSteps(all: { place: string; steps: StoredOptimizer["steps"] }[]): (number | undefined)[][] {
  const byPlace = new Map(all.map(({ place }) => [place, [] as (number | undefined)[]]));
  for (const { place, steps } of all) {
    const agreed = byPlace.get(place) ?? [];
    for (const [index, step] of steps.flatMap((file) => [...file.entries()])) {
      agreed[index] ??= step;
      if (step === undefined || step === agreed[index]) continue;
      throw mixedSaves(`the layer-wise files are at steps ${agreed[index]} and ${step}`);
    }
  }
  return all.map(({ place }) => byPlace.get(place) ?? []);
}

function pairScalers(parts: Parts, modelFile: PyValue): [ValueLeaf, PyValue][] {
  const stored = chainOf(lookup(modelFile, "optimizer"));
  return chainedOptimizers(parts).flatMap(({ gradScaler: value }, position): [ValueLeaf, PyValue][] => {
    const found = lookup(stored[position], SCALER_KEY);
    return found ? [[{ name: `optimizer.${position}.${SCALER_KEY}`, path: [], value, assign: () => {} }, found]] : [];
  });
}

/** Groups go by position. A distributed optimizer that was given none takes those that are stored. */
function pairGroups(parts: Parts, stored: PyDict[][], file: string): [ValueLeaf, PyDict][] {
  let index = 0;
  return chainedOptimizers(parts).flatMap(({ paramGroups }, position) => {
    const [own, found] = [paramGroups as Record<string, unknown>[], stored[position] ?? []];
    const decays = (at: number): boolean =>
      [undefined, numberOf(found[at].get("wd_mult")) ?? own[at].wd_mult].includes(own[at].wd_mult);
    if (own.length > 0 && !(own.length === found.length && own.every((_, at) => decays(at)))) {
      const reason = `the ${own.length} groups of optimizer ${position} are not its ${found.length} stored ones, in number or in wd_mult`;
      throw new RestitchError("invalid", reason, { file });
    }
    return found.map((options, at): [ValueLeaf, PyDict] => {
      const { params: _, ...current } = own[at] ?? {};
      // A stateful cell, so that the job's object changes only once all checks have passed.
      const value = {
        stateDict: () => current,
        loadStateDict: (filled: object) => (own[at] = Object.assign(own[at] ?? {}, filled)),
      };
      return [{ name: groupName(index++), path: [], value, assign: () => {} }, options];
    });
  });
}
