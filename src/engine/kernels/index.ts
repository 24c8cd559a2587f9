import type { Kernels } from "./interface.ts";
import { createPlainKernels } from "./plain.ts";

export { canCast } from "./cast.ts";
export type { Kernels } from "./interface.ts";

/** The fastest kernels that this process can run, over a new arena that belongs to the calling thread. */
export function createKernels(arenaBytes: number): Kernels {
  return createPlainKernels(arenaBytes);
}
