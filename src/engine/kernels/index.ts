import { withWasmMemory } from "../address-space.ts";
import type { Kernels } from "./interface.ts";
import { createPlainKernels } from "./plain.ts";
import { createWasmKernels } from "./wasm.ts";

export { canCast } from "./cast.ts";
export type { Kernels } from "./interface.ts";

/**
 * The fastest kernels that this process can run, over a new arena that belongs to the calling thread.
 * The arena need not start at the start of its buffer.
 */
export function createKernels(arenaBytes: number): Kernels {
  return withWasmMemory(() => createWasmKernels(arenaBytes)) ?? createPlainKernels(arenaBytes);
}
