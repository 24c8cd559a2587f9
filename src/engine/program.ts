// The engine's instruction set. The planning thread compiles a job into programs, and any thread can run one.
import { type ErrorRecord, toErrorRecord } from "../errors.ts";
import type { ByteAddress, Descriptors } from "../storage/descriptors.ts";
import { DTYPES, type DType, type ElementConversion } from "../tensor/dtype.ts";
import type { Kernels } from "./kernels/interface.ts";
import { measureBlocks, measureGaps, measureNonFinite } from "./kernels/measure.ts";
import { measureNorms } from "./kernels/norms.ts";

/** endpoint, position, length, arena address */
export const READ = 0;
/** endpoint, position, length, arena address */
export const WRITE = 1;
/** arena address, length; appends to the results */
export const CRC = 2;
/** the arguments of `Kernels.copyGrid` */
export const COPY = 3;
/** the arguments of `Kernels.convert`, with names as their indexes */
export const CONVERT = 4;
/** dtype, arena address, dtype, arena address, count, atol, rtol, work address, work length; appends to the results */
export const COMPARE = 5;
/** dtype, arena address, count; appends to the results */
export const SCAN = 6;
/** the arguments of `Kernels.addProduct` */
export const ADD_PRODUCT = 7;
/** the arguments of `Kernels.scaleBlocks` */
export const SCALE_BLOCKS = 8;
/** the arguments of `Kernels.decodeMxfp4` */
export const DECODE_MXFP4 = 9;
/** 1 for the greatest magnitude or 0 for the sum of squares, then as `measureBlocks`; appends to the results */
export const MEASURE_BLOCKS = 10;
/** the arguments of `Kernels.blend` */
export const BLEND = 11;
/** the arguments of `measureNorms`; appends to the results */
export const MEASURE_NORMS = 12;
/** the arguments of `Kernels.spreadWithCrc32`; appends to the results */
export const SPREAD_WITH_CRC = 13;

/** The length of each instruction, its opcode included. */
export const WIDTHS: readonly number[] = [5, 5, 3, 10, 7, 10, 4, 8, 9, 5, 9, 7, 4, 6];
export const CONVERSIONS: readonly ElementConversion[] = ["cast", "swap-bytes", "negate", "conjugate"];

export interface Program {
  readonly code: Float64Array;
  /** A source that must be awaited has no address. */
  readonly endpoints: readonly (ByteAddress | undefined)[];
}

/** A finite value that the cast to `dtype` in instruction `at` made infinite. */
export interface Overflow {
  readonly value: number;
  readonly dtype: DType;
  readonly at: number;
}

export interface Outcome {
  /** The results, in order: CRCs, and what probes measured. */
  readonly crcs: number[];
  /** The first, if there were several. It does not stop the program. */
  readonly overflow?: Overflow;
  /** What stopped the program, and at which instruction. */
  readonly failure?: { readonly error: ErrorRecord; readonly at: number };
}

export function runProgram(
  code: Float64Array,
  endpoints: readonly ByteAddress[],
  kernels: Kernels,
  files: Descriptors,
): Outcome {
  const { arena } = kernels;
  const crcs: number[] = [];
  let overflow: Overflow | undefined;
  let at = 0;
  try {
    for (; at < code.length; at += WIDTHS[code[at]]) {
      const a = code[at + 1];
      const b = code[at + 2];
      switch (code[at]) {
        case READ:
          files.read(endpoints[a], arena, code[at + 4], code[at + 3], b);
          break;
        case WRITE:
          files.write(endpoints[a], arena, code[at + 4], code[at + 3], b);
          break;
        case CRC:
          crcs.push(kernels.crc32(a, b));
          break;
        case SPREAD_WITH_CRC:
          crcs.push(kernels.spreadWithCrc32(a, b, code[at + 3], code[at + 4], code[at + 5]));
          break;
        case COPY:
          kernels.copyGrid(
            a,
            b,
            code[at + 3],
            code[at + 4],
            code[at + 5],
            code[at + 6],
            code[at + 7],
            code[at + 8],
            code[at + 9],
          );
          break;
        case CONVERT: {
          const dtype = DTYPES[code[at + 3]];
          const value = kernels.convert(CONVERSIONS[a], DTYPES[b], dtype, code[at + 4], code[at + 5], code[at + 6]);
          if (value !== undefined) overflow ??= { value, dtype, at };
          break;
        }
        case COMPARE: {
          const [otherType, otherAt, count, atol, rtol, workAt, length] = code.subarray(at + 3);
          const [left, right] = [
            { dtype: DTYPES[a], at: b },
            { dtype: DTYPES[otherType], at: otherAt },
          ];
          crcs.push(...measureGaps(kernels, left, right, count, atol, rtol, { at: workAt, length }));
          break;
        }
        case ADD_PRODUCT:
          kernels.addProduct(a, b, code[at + 3], code[at + 4], code[at + 5], code[at + 6], code[at + 7]);
          break;
        case SCALE_BLOCKS:
          kernels.scaleBlocks(a, b, code[at + 3], code[at + 4], code[at + 5], code[at + 6], code[at + 7], code[at + 8]);
          break;
        case DECODE_MXFP4:
          kernels.decodeMxfp4(a, b, code[at + 3], code[at + 4]);
          break;
        case MEASURE_BLOCKS:
          measureBlocks(kernels, a === 1, code.subarray(at + 2), crcs);
          break;
        case BLEND:
          kernels.blend(a, b, code[at + 3], code[at + 4], code[at + 5], code[at + 6]);
          break;
        case MEASURE_NORMS:
          crcs.push(...measureNorms(kernels, a, b, code[at + 3]));
          break;
        case SCAN:
          crcs.push(...measureNonFinite(kernels, { dtype: DTYPES[a], at: b }, code[at + 3]));
          break;
      }
    }
    return { crcs, overflow };
  } catch (error) {
    return { crcs, failure: { error: toErrorRecord(error), at } };
  }
}
