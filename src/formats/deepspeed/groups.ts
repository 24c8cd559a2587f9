// What native and Universal saves both give: trained parameters, and the groups that set their options.
import { entriesOf, itemsOf, lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { groupOptions } from "../../state/optimizer.ts";
import type { OptimizerState } from "../../state/resumable.ts";
import type { OptimizerSettings } from "../../state/snapshot.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { ModelStates } from "./model-states.ts";

export interface Trained {
  readonly masters: ReadonlyMap<string, Tensor>;
  readonly states: OptimizerState;
  /** As they are stored, if they are. */
  readonly paramGroups?: PyValue;
  /** The dict that holds the loss scaler. */
  readonly header?: PyValue;
  readonly ranks: number;
}

/** A group's `params` are numbers of flat groups, of which stage 3 makes several from a large group. */
export function namedGroups({ paramGroups, masters }: Trained, model: ModelStates): OptimizerSettings["groups"] {
  const stored = itemsOf(paramGroups) ?? [];
  const isCoupled =
    lookup(model.saved, "ds_config", "optimizer", "params", "adam_w_mode") === false &&
    /^adam$/i.test(String(lookup(model.saved, "ds_config", "optimizer", "type")));
  return stored.map((group, index) => {
    const flatGroups = itemsOf(lookup(group, "params")) ?? [index];
    const parameters =
      stored.length === 1
        ? [...masters.keys()]
        : flatGroups.flatMap((flat) => [...(model.flatGroups[Number(flat)]?.keys() ?? [])]);
    const options = groupOptions(entriesOf(group) ?? new Map());
    if (isCoupled) options.set("decoupled_weight_decay", false);
    return { parameters, options };
  });
}
