// Under `ulimit -v`, V8 ends the process when it cannot reserve addresses. So room is looked for first.

import fs from "node:fs";
import { attempt } from "../errors.ts";

/** Left for the calling thread's heap, buffers and helper threads to grow into. */
const RESERVE_BYTES = 2 ** 30;
/** V8 surrounds a WebAssembly memory with guard pages. */
const WASM_ADDRESS_BYTES = 10 * 2 ** 30;

let limit: number | undefined;

/** The bytes of address space that the process can spare. */
export function spareAddressSpace(): number {
  limit ??= procFigure("limits", /^Max address space +(\d+)/m) ?? Number.POSITIVE_INFINITY;
  if (limit === Number.POSITIVE_INFINITY) return limit;
  return Math.max(0, limit - RESERVE_BYTES - 1024 * (procFigure("status", /^VmSize:\s+(\d+)/m) ?? 0));
}

/** Makes something that has a WebAssembly memory. There is no WebAssembly under --jitless, and may be no room for it. */
export function withWasmMemory<T>(make: () => T): T | undefined {
  return spareAddressSpace() < WASM_ADDRESS_BYTES ? undefined : attempt(make);
}

let descriptors: number | undefined;

/** How many files the process may have open, or 0 where the system does not say. */
export function descriptorLimit(): number {
  descriptors ??= procFigure("limits", /^Max open files +(\d+)/m) ?? 0;
  return descriptors;
}

function procFigure(name: string, pattern: RegExp): number | undefined {
  const figure = attempt(() => fs.readFileSync(`/proc/self/${name}`, "utf8"))?.match(pattern)?.[1];
  return figure === undefined ? undefined : Number(figure);
}
