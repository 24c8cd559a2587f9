import { singleRank } from "../../comm/local.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { RestitchError } from "../../errors.ts";
import { type GroupRank, ownedParameters } from "../../formats/megatron/ownership.ts";
import { MASTER } from "../../state/optimizer.ts";
import { volume } from "../../tensor/box.ts";
import type { FloatDType } from "../../tensor/dtype.ts";
import {
  ADAM_STATES,
  allocate,
  assertParameters,
  assertStateTypes,
  type MegatronParameter,
  type OwnedState,
  type StateTypes,
  withCount,
} from "./parameters.ts";

/** One optimizer of a layer-wise chain, such as Muon or the Adam that goes with it. */
export interface ChainedOptimizer {
  /** The dtype of each state, by name. By default `param` (the master weight), `exp_avg` and `exp_avg_sq` in float32. */
  readonly states?: Readonly<Record<string, FloatDType>>;
  /**
   * Each group's `params`, in the order that the model registers them, and its options, such as `lr` and `step`. A
   * `Checkpointer` saves and fills the options of these very objects.
   */
  readonly paramGroups: readonly { readonly params: readonly MegatronParameter[]; [option: string]: unknown }[];
  /** A float16 job's loss scaler, as for a {@link DistributedOptimizerState}. */
  readonly gradScaler?: Record<string, unknown>;
}

/** Options of a {@link LayerWiseOptimizerState}. */
export interface LayerWiseOptimizerOptions {
  /** The data-parallel ranks, context-parallel ones included. By default, this one alone. */
  group?: ProcessGroup;
  /** The ranks that hold the same experts. By default, `group`. */
  expertGroup?: ProcessGroup;
}

/**
 * The state of Megatron's layer-wise optimizer, in which each data-parallel rank owns whole parameters. It starts as
 * zeros. An optimizer with no parameters is a stub, which is left out.
 */
export class LayerWiseOptimizerState {
  readonly optimizers: readonly Required<ChainedOptimizer>[];
  /** As they were given, with the defaults filled in. */
  readonly options: Readonly<Required<LayerWiseOptimizerOptions>>;
  /** This rank's parameters, group by group. A float32 one has no master. */
  readonly owned: readonly OwnedState[];

  constructor(optimizers: readonly ChainedOptimizer[], options: LayerWiseOptimizerOptions = {}) {
    const { group = singleRank(), expertGroup = group } = options;
    if (!optimizers.every(({ paramGroups }) => paramGroups?.every(({ params }) => Array.isArray(params))))
      throw new RestitchError("invalid", "each optimizer needs `paramGroups`, and each group its `params`");
    this.options = { group, expertGroup };
    this.optimizers = optimizers
      .filter(({ paramGroups }) => paramGroups.some(({ params }) => params.length > 0))
      .map(({ states = ADAM_STATES, paramGroups, gradScaler = {} }) => ({ states, paramGroups, gradScaler }));
    assertParameters(groupsOf(this).flatMap(({ params }) => params));
    for (const { states } of this.optimizers) assertStateTypes(states);

    const types = statesOfGroups(this);
    this.owned = deal(this).flatMap((parameters, index) =>
      parameters.map((parameter) => {
        const length = volume(parameter.shape);
        const kept = Object.entries(types[index]).filter(([name]) => name !== MASTER || parameter.dtype !== "float32");
        return { parameter, start: 0, length, state: allocate(Object.fromEntries(kept), length) };
      }),
    );
  }
}

/** The groups of the whole chain. */
export function groupsOf({ optimizers }: LayerWiseOptimizerState): ChainedOptimizer["paramGroups"] {
  return optimizers.flatMap(({ paramGroups }) => paramGroups);
}

export function statesOfGroups({ optimizers }: LayerWiseOptimizerState): StateTypes[] {
  return optimizers.flatMap(({ states, paramGroups }) => paramGroups.map(() => states));
}

const rankIn = ({ rank, size }: ProcessGroup): GroupRank => ({ rank, ranks: size });

/** What the rank with these group ranks, by default this one, owns of each group. */
export function deal(
  state: LayerWiseOptimizerState,
  dense = rankIn(state.options.group),
  expert = rankIn(state.options.expertGroup),
): MegatronParameter[][] {
  const groups = groupsOf(state).map(({ params }) =>
    params.map((parameter) => ({ ...withCount(parameter), expertParallel: parameter.expertParallel })),
  );
  return ownedParameters(groups, dense, expert).map((group) => group.map(({ parameter }) => parameter));
}
