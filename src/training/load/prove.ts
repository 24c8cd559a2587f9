// Runs the checks that a reader left for values to settle, such as whether flat optimizer state is named rightly.
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { Resources } from "../../engine/budget.ts";
import { assertChecksPass, type ValueCheck } from "../../state/checks.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { planOnRoot } from "../root.ts";
import { isReadable } from "./sources.ts";

const canRun = ({ equal = [] }: { equal?: readonly Tensor[] }): boolean => equal.every(isReadable);

/** The ranks that can read what a check compares take turns. Gives a warning if no rank can. */
export async function proveValues(
  group: ProcessGroup,
  checks: readonly ValueCheck[],
  { memory, threads }: Resources,
): Promise<string[]> {
  const { own, skipped } = await planOnRoot(group, "planning the checks", checks.map(canRun), (all) => {
    const shares = all.map((): number[] => []);
    const count = all.reduce((most, { length }) => Math.max(most, length), 0);
    let skipped = 0;
    for (let index = 0; index < count; index++) {
      const able = shares.filter((_, rank) => all[rank][index]);
      if (able.length > 0) able[index % able.length].push(index);
      else skipped++;
    }
    return shares.map((own) => ({ own, skipped }));
  });
  const share = own.map((index) => checks[index]);
  await group.collectively("checking the optimizer state", () => assertChecksPass(share, { memory, threads }));
  if (skipped === 0) return [];
  return [`${skipped} master weights were not compared with the model's, because no one rank sees all their files`];
}
