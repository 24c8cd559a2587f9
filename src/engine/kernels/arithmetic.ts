import type { Kernels } from "./interface.ts";

const { fround } = Math;
const E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6];

export type Arithmetic = Pick<
  Kernels,
  "addProduct" | "blend" | "sumOfSquares" | "scaleBlocks" | "greatestMagnitude" | "hasFullExponent" | "decodeMxfp4"
>;

/** The arithmetic kernels in plain JavaScript. Every step is rounded to float32. */
export function plainArithmetic(view: DataView): Arithmetic {
  const get = (matrix: number, index: number): number => view.getFloat32(matrix + 4 * index, true);
  const set = (matrix: number, index: number, value: number): void => view.setFloat32(matrix + 4 * index, value, true);
  return {
    addProduct(target, left, right, rows, columns, rank, scale): void {
      for (let row = 0, index = 0; row < rows; row++) {
        for (let column = 0; column < columns; column++, index++) {
          let sum = 0;
          for (let step = 0; step < rank; step++) {
            sum = fround(sum + fround(get(left, row * rank + step) * get(right, step * columns + column)));
          }
          set(target, index, get(target, index) + fround(sum * fround(scale)));
        }
      }
    },

    scaleBlocks(target, scales, rows, columns, blockRows, blockColumns, firstRow, firstColumn): void {
      const scalesInRow = Math.ceil((firstColumn + columns) / blockColumns);
      for (let row = 0, index = 0; row < rows; row++) {
        const first = scalesInRow * Math.floor((firstRow + row) / blockRows);
        for (let column = 0; column < columns; column++, index++) {
          const scale = get(scales, first + Math.floor((firstColumn + column) / blockColumns));
          set(target, index, get(target, index) * scale);
        }
      }
    },

    blend(target, source, count, keep, add, divisor): void {
      for (let index = 0; index < count; index++) {
        const sum = fround(get(target, index) * fround(keep)) + fround(get(source, index) * fround(add));
        set(target, index, fround(sum) / fround(divisor));
      }
    },

    sumOfSquares(a, b, count, aFactor, bFactor): number {
      let sum = 0;
      for (let index = 0; index < count; index++) {
        sum += fround(fround(get(a, index) * aFactor) + fround(get(b, index) * bFactor)) ** 2;
      }
      return sum;
    },

    greatestMagnitude(at, rows, columns, rowStride): number {
      let greatest = 0;
      for (let row = 0; row < rows; row++) {
        for (let column = 0; column < columns; column++) {
          greatest = Math.max(greatest, Math.abs(get(at, row * rowStride + column)));
        }
      }
      return greatest;
    },

    hasFullExponent(at, words, mask): boolean {
      // Adding 1 to an exponent that is all ones carries into the bit above it.
      const ones = mask & ~(mask << 1);
      let carries = 0;
      for (let index = 0; index < words; index++) carries |= (view.getInt32(at + 4 * index, true) & mask) + ones;
      return (carries & ~mask) !== 0;
    },

    decodeMxfp4(target, codes, exponents, blocks): void {
      for (let index = 0; index < 32 * blocks; index++) {
        const code = (view.getUint8(codes + (index >> 1)) >> (4 * (index & 1))) & 15;
        set(target, index, E2M1[code] * fround(2 ** (view.getUint8(exponents + (index >> 5)) - 127)));
      }
    },
  };
}
