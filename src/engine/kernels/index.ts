import { spareAddressSpace } from "../address-space.ts";
import type { Kernels } from "./interface.ts";
import { createPlainKernels } from "./plain.ts";
import { createWasmKernels } from "./wasm.ts";

export { canCast } from "./cast.ts";
export type { Kernels } from "./interface.ts";

/** V8 surrounds a WebAssembly memory with guard pages. */
const WASM_ADDRESS_BYTES = 10 * 2 ** 30;

/**
 * The fastest kernels that this process can run, over a new arena that belongs to the calling thread.
 * The arena need not start at the start of its buffer.
 */
export function createKernels(arenaBytes: number): Kernels {
  if (spareAddressSpace() < WASM_ADDRESS_BYTES) return createPlainKernels(arenaBytes);
  try {
    return createWasmKernels(arenaBytes);
  } catch {
    // There is no WebAssembly under --jitless.
    return createPlainKernels(arenaBytes);
  }
}
