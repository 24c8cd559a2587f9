// Between a live layer-wise optimizer and its `layer_wise_optimizer_<dp>.pt` files.
import { itemsOf, lookup, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { NAMES_KEY } from "../../formats/megatron/distrib-optim.ts";
import { groupsIn } from "../../formats/megatron/groups.ts";
import { chainOf, formatIndexedState, parseIndexedState } from "../../formats/megatron/indexed-optim.ts";
import type { GroupRank } from "../../formats/megatron/ownership.ts";
import { mixedSaves } from "../../formats/mixed-steps.ts";
import { groupOptions } from "../../state/optimizer.ts";
import { readScalars, scalarTensor } from "../../state/scalars.ts";
import { tensorIn } from "../state/shard.ts";
import type { MemoryOf } from "./flat-file.ts";
import { deal, groupsOf, type LayerWiseOptimizerState } from "./layer-wise-state.ts";
import { formatNames, type NamedState, parseNames } from "./naming.ts";
import type { MegatronParameter } from "./parameters.ts";

/** What all ranks must agree on for each parameter to have one owner. */
export function ownershipOf(state: LayerWiseOptimizerState): string {
  const describe = (it: MegatronParameter): unknown => [it.name, it.shape, it.dtype, it.chunk ?? 0, !it.expertParallel];
  return JSON.stringify(groupsOf(state).map(({ params }) => params.map(describe)));
}

/** This rank's share of each optimizer in the chain. `options` are those of all the chain's groups. */
export function formatShare(state: LayerWiseOptimizerState, options: readonly PyDict[], memoryOf: MemoryOf): PyDict[] {
  const { group } = state.options;
  const arraysOf = new Map(state.owned.map((owned) => [owned.parameter, owned.state]));
  const waiting = deal(state).map((parameters, index) => ({ parameters, options: options[index] }));
  const isMixed = groupsOf(state).some(({ params }) => params.some(({ dtype }) => dtype !== "float32"));
  return state.optimizers.map(({ states, paramGroups }) => {
    const groups = waiting.splice(0, paramGroups.length);
    const filled = groups.map(({ parameters, options }) => {
      // torch's Adam counts steps for each parameter. FusedAdam, which alone has `bias_correction`, does for a group.
      const step = options.has("betas") && !options.has("bias_correction") ? numberOf(options.get("step")) : undefined;
      const counted = step !== undefined ? [["step", scalarTensor(step)] as const] : [];
      const members = parameters.map((parameter) => {
        const arrays = Object.entries(arraysOf.get(parameter) ?? {});
        const tensors = arrays.map(
          ([name, it]) => [name, tensorIn(memoryOf(it), states[name], parameter.shape)] as const,
        );
        return new Map([...counted, ...tensors]);
      });
      return { options, members };
    });
    const parameters = groups.flatMap((it) => it.parameters).map((parameter, at) => ({ ...parameter, at }));
    return formatIndexedState(filled, isMixed).set(NAMES_KEY, formatNames({ ranks: group.size, parameters }));
  });
}

/** The state in the file that the rank with these group ranks wrote. */
export function nameShare(
  file: PyValue,
  state: LayerWiseOptimizerState,
  dense: GroupRank,
  expert: GroupRank,
): NamedState[] {
  const chain = chainOf(file);
  const inferred = chain.some((optimizer) => lookup(optimizer, NAMES_KEY) === undefined);
  const members = inferred ? deal(state, dense, expert) : chain.flatMap((it) => recordedMembers(it, dense.ranks));
  return Array.from(parseIndexedState(file, members), ([parameter, states]) => ({ parameter, states, inferred }));
}

function recordedMembers(optimizer: PyValue, savedRanks: number): MegatronParameter[][] {
  const { ranks, parameters } = parseNames(lookup(optimizer, NAMES_KEY) ?? null);
  if (ranks !== savedRanks)
    throw mixedSaves(`it is from ${ranks} data-parallel ranks, and the model from ${savedRanks}`);
  const byIndex = new Map<PyValue, MegatronParameter>(parameters.map((parameter) => [parameter.at, parameter]));
  return groupsIn(optimizer).map((group) =>
    (itemsOf(group.get("params")) ?? []).flatMap((at) => byIndex.get(at) ?? []),
  );
}

/** The step of each group in a file, if the file has members of it: only their owners count. */
export function stepsIn(file: PyValue): Promise<(number | undefined)[]> {
  const steps = chainOf(file).flatMap((optimizer) =>
    groupsIn(optimizer).map((group) => {
      const [first] = itemsOf(group.get("params")) ?? [];
      const states = lookup(optimizer, "optimizer", "state") ?? lookup(optimizer, "state");
      return typeof first === "number" ? (lookup(states, first, "step") ?? group.get("step")) : undefined;
    }),
  );
  return readScalars(steps, "step");
}

/** The options of each group in a file, with the `steps` that its owners counted. */
export function optionsIn(file: PyValue, steps: readonly (number | undefined)[]): PyDict[] {
  return groupsIn(file).map((group, index) => {
    const [options, step] = [groupOptions(group), steps[index]];
    return step === undefined ? options : options.set("step", step);
  });
}
