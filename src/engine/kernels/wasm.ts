import { type DType, FLOAT_DTYPES, isFloat, itemSize } from "../../tensor/dtype.ts";
import type { Arithmetic } from "./arithmetic.ts";
import { canCast, castElements, firstOverflow, isQuantizing } from "./cast.ts";
import { convertElements } from "./convert.ts";
import type { Kernels } from "./interface.ts";
import { WASM_BASE64 } from "./wasm.generated.ts";

/** What kernels/index.ts exports. Its addresses count from the start of the memory. */
interface Exports extends Pick<Kernels, "crc32" | "spreadWithCrc32" | "copyGrid">, Arithmetic {
  ARENA: { value: number };
  LOOKUP_TABLE: { value: number };
  cast(from: number, to: number, target: number, source: number, count: number): number;
  castToFloat8(target: number, source: number, count: number): void;
  lookUp(size: number, target: number, source: number, count: number): void;
}

/** TypeScript declares this only together with the DOM. */
declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object;
  Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer };
  Instance: new (module: object, imports: object) => { exports: Exports };
};

const PAGE_BYTES = 65536;
/** The tables and work space before the arena. */
const RESERVED_PAGES = 1;
const EVERY_BYTE = Uint8Array.from({ length: 256 }, (_, byte) => byte);

let compiled: object | undefined;

/** The SIMD kernels. Throws where WebAssembly, its SIMD instructions or its memory cannot be had. */
export function createWasmKernels(arenaBytes: number): Kernels {
  compiled ??= new WebAssembly.Module(Buffer.from(WASM_BASE64, "base64"));
  const pages = RESERVED_PAGES + Math.ceil(arenaBytes / PAGE_BYTES);
  const memory = new WebAssembly.Memory({ initial: pages, maximum: pages });
  const { exports } = new WebAssembly.Instance(compiled, { env: { memory } });
  const { ARENA, LOOKUP_TABLE, crc32, copyGrid, cast, lookUp, addProduct, scaleBlocks } = exports;
  const base = ARENA.value;
  const view = new DataView(memory.buffer, base, arenaBytes);
  let tabulated = "";
  let tableOverflows = false;

  function tabulate(from: DType, to: DType): void {
    if (tabulated === `${from} ${to}`) return;
    const entriesBytes = 256 * itemSize(to);
    new Uint8Array(memory.buffer, LOOKUP_TABLE.value + entriesBytes).set(EVERY_BYTE);
    const table = new DataView(memory.buffer, LOOKUP_TABLE.value);
    tableOverflows = castElements(table, from, to, 0, entriesBytes, 256) !== undefined;
    tabulated = `${from} ${to}`;
  }

  return {
    arena: new Uint8Array(memory.buffer, base, arenaBytes),

    crc32(at, length): number {
      return crc32(base + at, length) >>> 0;
    },

    spreadWithCrc32(target, source, run, rows, stride): number {
      return exports.spreadWithCrc32(base + target, base + source, run, rows, stride) >>> 0;
    },

    copyGrid(target, source, run, rows, targetRowStride, sourceRowStride, columns, targetStep, sourceStep): void {
      const to = base + target;
      copyGrid(to, base + source, run, rows, targetRowStride, sourceRowStride, columns, targetStep, sourceStep);
    },

    addProduct(target, left, right, ...sizes): void {
      addProduct(base + target, base + left, base + right, ...sizes);
    },

    scaleBlocks(target, scales, ...sizes): void {
      scaleBlocks(base + target, base + scales, ...sizes);
    },

    blend(target, source, ...numbers): void {
      exports.blend(base + target, base + source, ...numbers);
    },

    sumOfSquares(a, b, ...numbers): number {
      return exports.sumOfSquares(base + a, base + b, ...numbers);
    },

    greatestMagnitude(at, rows, columns, rowStride): number {
      return exports.greatestMagnitude(base + at, rows, columns, rowStride);
    },

    hasFullExponent(at, words, mask): boolean {
      return Boolean(exports.hasFullExponent(base + at, words, mask));
    },

    decodeMxfp4(target, codes, exponents, blocks): void {
      exports.decodeMxfp4(base + target, base + codes, base + exponents, blocks);
    },

    convert(conversion, from, to, target, source, count): number | undefined {
      if (isQuantizing(from, to)) return void exports.castToFloat8(base + target, base + source, count);
      if (conversion !== "cast" || from === to || !isFloat(to) || !canCast(from, to)) {
        return convertElements(view, conversion, from, to, target, source, count);
      }
      if (isFloat(from)) {
        const [fromIndex, toIndex] = [FLOAT_DTYPES.indexOf(from), FLOAT_DTYPES.indexOf(to)];
        if (!cast(fromIndex, toIndex, base + target, base + source, count)) return undefined;
      } else {
        tabulate(from, to);
        lookUp(itemSize(to), base + target, base + source, count);
        if (!tableOverflows) return undefined;
      }
      return firstOverflow(view, from, to, target, source, count);
    },
  };
}
