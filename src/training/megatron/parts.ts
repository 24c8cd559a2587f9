// Sorts one rank's state by the file of Megatron's that each part goes to.
import { RestitchError } from "../../errors.ts";
import { setProperty } from "../../state/plain.ts";
import { sameShape, volume } from "../../tensor/box.ts";
import { EXTRA_STATE, isPlainObject, type Leaves, leavesOf, type State, type ValueLeaf } from "../state/leaves.ts";
import { DistributedOptimizerState } from "./distributed-state.ts";
import type { Grid } from "./grid.ts";
import { groupsOf, LayerWiseOptimizerState } from "./layer-wise-state.ts";

export const MODEL_KEY = /^model\d*$/;

export interface Parts {
  /** The keys of the model: `model`, or one for each virtual stage. */
  readonly chunks: readonly string[];
  /** The leaves of the model, and the extra state. */
  readonly leaves: Leaves;
  /** The other keys of the model file, each as one value. */
  readonly others: readonly ValueLeaf[];
  /** Stubs are left out. */
  readonly distributed: readonly DistributedOptimizerState[];
  readonly layerWise: LayerWiseOptimizerState | undefined;
  /** The `paramGroups` of those, through the whole chain. */
  readonly groups: readonly Record<string, unknown>[];
}

/** With `keep`, only the model and those keys count. */
export function partsOf(state: State, grid: Grid, keep?: readonly string[]): Parts {
  if (!isPlainObject(state))
    throw new RestitchError("invalid", "the state must be a plain object, such as { model, optimizer, args }");
  const keys = Object.keys(state).filter((key) => state[key] !== undefined);
  const chunks = keys.filter((key) => MODEL_KEY.test(key));
  if (chunks.join() !== "model" && !(chunks.length > 1 && chunks.every((_, at) => chunks.includes(`model${at}`))))
    throw new RestitchError("invalid", "the state needs `model`, or for virtual stages `model0`, `model1` and so on");
  const leaves = leavesOf(Object.fromEntries(chunks.map((key) => [key, state[key]])));
  for (const { name, shape, parts } of leaves.tensors) {
    if (volume(shape) === 0 || (parts.length === 1 && sameShape(parts[0].size, shape))) continue;
    const hint = "Give this rank's part as a tensor of its own: { dtype, shape, data }";
    throw new RestitchError("invalid", "the megatron-torch format takes no shards", { tensor: name, hint });
  }

  const rest = keys.filter((key) => !chunks.includes(key) && (keep?.includes(key) ?? true));
  const cells = rest.map((name): ValueLeaf => {
    return { name, path: [name], value: state[name], assign: (value) => setProperty(state, name, value) };
  });
  const chain = rest.includes("optimizer") ? [state.optimizer].flat() : [];
  const distributed = chain.filter((it) => it instanceof DistributedOptimizerState);
  const layerWise = chain.find((it) => it instanceof LayerWiseOptimizerState);
  const isShared = layerWise !== undefined || distributed.length > 0;
  if (isShared && chain.length !== (layerWise ? 1 : distributed.length))
    throw new RestitchError("invalid", "`optimizer` is one layer-wise state, or any number of distributed ones");
  const parts = {
    chunks,
    leaves: { ...leaves, extraState: cells.find(({ name }) => name === EXTRA_STATE) },
    others: cells.filter(({ name }) => name !== EXTRA_STATE && !(isShared && name === "optimizer")),
    distributed: distributed.filter(({ parameters }) => parameters.length > 0),
    layerWise: layerWise?.optimizers.length ? layerWise : undefined,
  };
  assertGroupsFitGrid(parts, grid);
  const groups = parts.layerWise
    ? groupsOf(parts.layerWise)
    : parts.distributed.flatMap((it) => it.options.paramGroups);
  return { ...parts, groups };
}

/** The settings of each optimizer in the chain. */
export function chainedOptimizers({
  distributed,
  layerWise,
}: Parts): readonly { paramGroups: readonly object[]; gradScaler: Record<string, unknown> }[] {
  return layerWise?.optimizers ?? distributed.map(({ options }) => options);
}

export function isForExperts({ parameters }: DistributedOptimizerState): boolean {
  return parameters[0].expertParallel === true;
}

/** An optimizer on other ranks than the grid's would be saved under another's name. */
function assertGroupsFitGrid({ distributed, layerWise }: Omit<Parts, "groups">, grid: Grid): void {
  const groups = distributed.map((it) => ({ group: it.options.group, forExperts: isForExperts(it) }));
  if (layerWise) groups.push({ group: layerWise.options.group, forExperts: false });
  if (layerWise && groupsOf(layerWise).some(({ params }) => params.some((it) => it.expertParallel)))
    groups.push({ group: layerWise.options.expertGroup, forExperts: true });
  for (const { group, forExperts } of groups) {
    const { rank, ranks } = grid.groupRank(forExperts);
    if (group.rank === rank && group.size === ranks) continue;
    const among = `the ranks with its ${forExperts ? "experts" : "weights"}`;
    const reason = `it is rank ${group.rank} of ${group.size} in its optimizer's group, and ${rank} of ${ranks} among ${among}`;
    throw new RestitchError("invalid", reason, { hint: "Check `parallelism`, and the group given to the optimizer" });
  }
}
