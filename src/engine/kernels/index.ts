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
  try {
    return createWasmKernels(arenaBytes);
  } catch {
    // There is no WebAssembly under --jitless, and no room for its guard pages under `ulimit -v`.
    return createPlainKernels(arenaBytes);
  }
}
