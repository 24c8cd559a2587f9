// What DeepSpeed's loader of Universal Checkpoints does wrong or leaves undone, without a word of its own.

import { repr } from "../../state/repr.ts";
import type { OptimizerSettings } from "../../state/snapshot.ts";
import { partitionLength } from "../../tensor/layouts/zero.ts";
import { MODEL_FILE } from "./files.ts";
import { ZERO_ALIGNMENT } from "./read-zero.ts";

const MAX_RANKS = 1024;
/** The default `sub_group_size`, above which stage 3 makes several flat groups of one group. */
const SUB_GROUP_SIZE = 1e9;

export interface Contents {
  readonly groups: OptimizerSettings["groups"];
  /** The number of elements in each group. */
  readonly counts: readonly number[];
  /** The names of frozen parameters and buffers. */
  readonly untrained: readonly string[];
  readonly hasScheduler: boolean;
}

/** The limits that apply to these contents, as sentences for the user. */
export function loaderLimits({ groups, counts, untrained, hasScheduler }: Contents): string[] {
  const limits = ['to resume from it, set "checkpoint": {"load_universal": true} in the DeepSpeed config'];
  if (untrained.length > 0) {
    limits.push(
      `DeepSpeed will not restore frozen parameters or buffers (${untrained.length} here, such as ${untrained[0]}): load them from "module" in ${MODEL_FILE} before deepspeed.initialize`,
    );
  }
  limits.push(
    groups.length === 1
      ? "the resuming optimizer must have one parameter group: stages 1 and 2 leave any further group unloaded"
      : `the resuming optimizer must have the same ${groups.length} parameter groups, in the same order`,
  );
  const differing = [...groups[0].options].filter(([key, value]) =>
    groups.some(({ options }) => repr(options.get(key) ?? null) !== repr(value)),
  );
  if (differing.length > 0) {
    const keys = differing.map(([key]) => key).join(", ");
    limits.push(`stage 3 will give every group the first one's ${keys}: set the others again after loading`);
  }
  if (groups.length > 1 || counts[0] > SUB_GROUP_SIZE) {
    limits.push(
      "stage 3 with torch.optim's Adam will count each step once for every flat group: clone each state's step after loading",
    );
  }
  for (let ranks = 2; ranks <= MAX_RANKS; ranks++) {
    const group = counts.findIndex(
      (count) => count > 0 && partitionLength(count, ranks, ZERO_ALIGNMENT) * (ranks - 1) >= count,
    );
    if (group < 0) continue;
    limits.push(
      `stages 1 and 2 raise IndexError when a rank holds only padding, which for group ${group} first happens on ${ranks} ranks`,
    );
    break;
  }
  if (!hasScheduler) limits.push("it has no lr_scheduler: a job that has one must pass load_lr_scheduler_states=False");
  return limits;
}
