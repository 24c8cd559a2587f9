import { crc32 } from "node:zlib";
import { plainArithmetic } from "./arithmetic.ts";
import { convertElements } from "./convert.ts";
import type { Kernels } from "./interface.ts";

/** Below this many bytes a loop costs less than a call to `copyWithin`. */
const SHORT_RUN = 24;

/** The kernels in plain JavaScript: the fallback where there is no WebAssembly, and the reference for it. */
export function createPlainKernels(arenaBytes: number): Kernels {
  const arena = new Uint8Array(arenaBytes);
  const view = new DataView(arena.buffer);
  return {
    arena,
    ...plainArithmetic(view),

    crc32(at, length): number {
      return crc32(arena.subarray(at, at + length));
    },

    spreadWithCrc32(target, source, run, rows, stride): number {
      this.copyGrid(target, source, run, 1, 0, 0, rows, stride, run);
      return this.crc32(source, run * rows);
    },

    copyGrid(target, source, run, rows, targetRowStride, sourceRowStride, columns, targetStep, sourceStep): void {
      for (let row = 0; row < rows; row++) {
        let to = target + row * targetRowStride;
        let from = source + row * sourceRowStride;
        for (let column = 0; column < columns; column++, to += targetStep, from += sourceStep) {
          if (run >= SHORT_RUN) arena.copyWithin(to, from, from + run);
          else for (let byte = 0; byte < run; byte++) arena[to + byte] = arena[from + byte];
        }
      }
    },

    convert(conversion, from, to, target, source, count): number | undefined {
      return convertElements(view, conversion, from, to, target, source, count);
    },
  };
}
