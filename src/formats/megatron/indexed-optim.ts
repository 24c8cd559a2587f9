// The form of an optimizer that holds entire parameters and knows them by index: a plain one inside
// `model_optim_rng.pt`, or one rank's share in `layer_wise_optimizer_<dp>.pt`.
import { dict, entriesOf, itemsOf, lookup, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MASTER } from "../../state/optimizer.ts";
import { formatShape, type Shape, sameShape } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { groupsIn } from "./groups.ts";

const MASTERS_KEY = "fp32_from_fp16_params";

export function layerWiseFileName(dataParallelRank: number): string {
  return `layer_wise_optimizer_${dataParallelRank}.pt`;
}

export interface IndexedParameter {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: Shape;
}

/** The chained optimizers in a saved state. Stubs, which hold nothing, are left out. */
export function chainOf(state: PyValue | undefined): PyValue[] {
  return (Array.isArray(state) ? state : [state ?? null]).filter((optimizer) => groupsIn(optimizer).length > 0);
}

/** A chain of one is saved as that one. */
export function chained(optimizers: PyValue[]): PyValue {
  return optimizers.length === 1 ? optimizers[0] : optimizers;
}

/** Each parameter's states. `members` are what each group holds, through the whole chain. */
export function parseIndexedState<P extends IndexedParameter>(
  state: PyValue | undefined,
  members: readonly (readonly P[])[],
): Map<P, Map<string, Tensor>> {
  const found = new Map<P, Map<string, Tensor>>();
  const waiting = [...members];
  for (const optimizer of chainOf(state)) {
    const byIndex = lookup(optimizer, "optimizer", "state") ?? lookup(optimizer, "state");
    for (const [position, group] of groupsIn(optimizer).entries()) {
      const [indexes, parameters] = [itemsOf(group.get("params")) ?? [], waiting.shift() ?? []];
      if (indexes.length !== parameters.length) {
        const reason = `a group holds ${indexes.length} parameters, where the model has ${parameters.length} for it`;
        throw new RestitchError("unsupported", reason, { tensor: parameters[0]?.name });
      }
      const masters = [...(itemsOf(lookup(optimizer, MASTERS_KEY, position)) ?? [])];
      for (const [at, parameter] of parameters.entries()) {
        const master = parameter.dtype === "float32" ? undefined : masters.shift();
        const stored = entriesOf(entriesOf(byIndex)?.get(indexes[at])) ?? [];
        const states = new Map<string, Tensor>();
        for (const [name, value] of [[MASTER, master], ...stored]) {
          if (!(value instanceof Tensor) || name === "step") continue;
          if (!sameShape(value.shape, parameter.shape)) {
            const reason = `its ${name} has shape ${formatShape(value.shape)}, not ${formatShape(parameter.shape)}`;
            throw new RestitchError("unsupported", reason, { tensor: parameter.name });
          }
          states.set(String(name), value);
        }
        found.set(parameter, states);
      }
    }
  }
  return found;
}

export interface IndexedGroup {
  readonly options: PyDict;
  /** Each member's states, with its master under `MASTER` if it has one. */
  readonly members: readonly ReadonlyMap<string, PyValue>[];
}

/** One optimizer's state. A float32 model's has no masters, and no level that would hold them. */
export function formatIndexedState(groups: readonly IndexedGroup[], mixedPrecision: boolean): PyDict {
  const state: PyDict = new Map();
  let next = 0;
  const numbered = groups.map(({ options, members }) => {
    const indexes = members.map((states) => {
      const others = [...states].filter(([name]) => name !== MASTER);
      if (others.length > 0) state.set(next, new Map(others));
      return next++;
    });
    return new Map([...options, ["params", indexes]]);
  });
  const optimizer = dict({ state, param_groups: numbered });
  if (!mixedPrecision) return optimizer;
  const masters = groups.map(({ members }) => members.flatMap((states) => states.get(MASTER) ?? []));
  return dict({ optimizer, [MASTERS_KEY]: masters });
}
