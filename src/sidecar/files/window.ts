// Tensor bytes reach Python through a file in memory that both processes hold.
import { execute } from "../../engine/execute.ts";
import { planFiles, type Slot } from "../../engine/plan.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { inheritedPath } from "../call.ts";

const nothing = async (): Promise<void> => {};

/** Writes the tensors' row-major bytes end to end, from the start of the file. */
export async function fillWindow(descriptor: number, slots: readonly Slot[], options: ReadOptions): Promise<void> {
  const sink = { address: { path: inheritedPath(descriptor) }, finish: nothing, abort: nothing };
  await execute(planFiles([{ name: "window", segments: slots }], options.origin), async () => sink, options);
}
