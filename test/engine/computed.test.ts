import { crc32 } from "node:zlib";
import fc from "fast-check";
import { expect, test } from "vitest";
import { blockSummaries, fromMxfp4, plusProduct, timesBlockScales } from "../../src/engine/computed.ts";
import { createPlainKernels } from "../../src/engine/kernels/plain.ts";
import { createWasmKernels } from "../../src/engine/kernels/wasm.ts";
import { readBuffer } from "../../src/engine/read.ts";
import { memoryBytes, readRange } from "../../src/storage/bytes.ts";
import { concat, narrow, reshape, split } from "../../src/tensor/compose.ts";
import { permute } from "../../src/tensor/primitives.ts";
import { cast, tensorOver } from "../../src/tensor/tensor.ts";

const { fround } = Math;
const wave = (count, seed) => Float32Array.from({ length: count }, (_, index) => Math.sin(seed + 1.7 * index));
const length = fc.integer({ min: 1, max: 19 });

function over(data, shape, extra = {}, remote = false) {
  const bytes = { ...memoryBytes(data), ...(remote && { address: undefined }) };
  return tensorOver({ kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size, ...extra }, shape);
}

const read = async (tensor, options = {}) => new Float32Array(await readBuffer("x", tensor, options));

const VIEWS = [
  (tensor) => tensor,
  (tensor) => permute(tensor, [1, 0]),
  (tensor) => narrow(tensor, 1, tensor.shape[1] >> 1, Math.ceil(tensor.shape[1] / 2)),
  (tensor) => narrow(reshape(tensor, [tensor.count]), 0, tensor.count >> 2, Math.ceil(tensor.count / 2)),
  (tensor) => permute(reshape(tensor, tensor.shape.toReversed()), [1, 0]),
  (tensor) => concat([tensor, tensor], 1),
  (tensor) => cast(cast(permute(tensor, [1, 0]), "bfloat16"), "float32"),
];

test("any view of a product added to scaled blocks equals the same view of the plain result", async () => {
  const shape = { rows: length, columns: length, rank: length, height: length, width: length };
  const job = { view: fc.constantFrom(...VIEWS), memory: fc.constantFrom(1024, 8192, 2 ** 20), remote: fc.boolean() };
  const property = fc.asyncProperty(fc.record({ ...shape, ...job }), async (it) => {
    const { rows, columns, rank, height, width, view, memory, remote } = it;
    const grid = [Math.ceil(rows / height), Math.ceil(columns / width)];
    const [base, scales, left, right] = [rows * columns, grid[0] * grid[1], rows * rank, rank * columns].map(wave);
    const expected = base.map((value, index) => {
      const [row, column] = [Math.floor(index / columns), index % columns];
      let sum = 0;
      for (let k = 0; k < rank; k++) sum = fround(sum + fround(left[k * rows + row] * right[k * columns + column]));
      const scale = scales[Math.floor(row / height) * grid[1] + Math.floor(column / width)];
      return fround(value * scale) + fround(sum * fround(0.3));
    });
    const sharded = concat(split(over(base, [rows, columns], {}, remote), 1, [columns >> 1, (columns + 1) >> 1]), 1);
    const scaled = timesBlockScales("x", sharded, over(scales, grid), [height, width]);
    const factors = [permute(over(left, [rank, rows]), [1, 0]), over(right, [rank, columns])];
    const merged = plusProduct("x", scaled, factors[0], factors[1], 0.3);
    expect(await read(view(merged), { memory })).toEqual(await read(view(over(expected, [rows, columns]))));
    const { bytes } = merged.pieces[0].source;
    expect(await readRange(bytes, 1, bytes.size - 2)).toEqual(Buffer.from(expected.buffer, 1, bytes.size - 2));
  });
  await fc.assert(property, { seed: 5, numRuns: 40 });
});

test("parts of products that take turns in one batch each get their own right factor", async () => {
  const [a, b] = [1, 2].map((seed) =>
    plusProduct("x", over(wave(128, 0), [4, 32]), over(wave(8, 0), [4, 2]), over(wave(64, seed), [2, 32]), 1),
  );
  const bytesOver = (shape) => {
    const bytes = memoryBytes(new Uint8Array(shape[0] * shape[1]).fill(127));
    return tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: bytes.size }, shape);
  };
  const decoded = fromMxfp4("x", bytesOver([1, 16]), bytesOver([1, 1]));
  const [first, second, third, fourth] = split(a, 0, [1, 1, 1, 1]);
  const swapped = concat(split(fourth, 1, [16, 16]).reverse(), 1);
  const parts = [first, b, second, decoded, third, swapped];
  const apart = await Promise.all(parts.map((part) => read(part)));
  expect([...(await read(concat(parts, 0)))]).toEqual(apart.flatMap((values) => [...values]));
});

test.each([0, 1, 2])("the stored checksum of input %i is checked", async (damaged) => {
  const inputs = [0, 1, 2].map((index) => {
    const data = wave(64, index);
    const crc = crc32(new Uint8Array(data.buffer));
    if (index === damaged) data[63] = 0;
    return over(data, [8, 8], { crc });
  });
  await expect(read(plusProduct("x", inputs[0], inputs[1], inputs[2], 1))).rejects.toThrow(/fail their checksum/);
});

test("the plain kernels and the SIMD ones agree bit for bit, at any alignment", () => {
  const both = [createPlainKernels(8192), createWasmKernels(8192)];
  const property = fc.property(length, length, length, length, fc.nat(3), (rows, columns, rank, block, at) => {
    const distances = [];
    for (const kernels of both) {
      kernels.arena.set(new Uint8Array(wave(2000, rows).buffer), at);
      kernels.addProduct(at, at + 2000, at + 4000, rows, columns, rank, 0.7);
      kernels.blend(at, at + 2000, rows * columns, 0.9, 0.1, block);
      kernels.scaleBlocks(at, at + 6000, rows, columns, block, rank, block - 1, rank >> 1);
      distances.push(kernels.sumOfSquares(at, at + 2000, rows * columns, 0.5, -(rank % 2)));
      kernels.convert("cast", "float32", "float8_e4m3fn", at + 2000, at, rows * columns);
      kernels.decodeMxfp4(at + 4000, at + 100, at + 200, rank >> 1);
    }
    const greatest = both.map((kernels) => kernels.greatestMagnitude(at, rows, columns, columns + block));
    expect(greatest[0]).toBe(greatest[1]);
    // This sum alone is rounded differently.
    expect(distances[1] / distances[0]).toBeCloseTo(1, 6);
    expect(Buffer.compare(both[0].arena, both[1].arena)).toBe(0);
  });
  fc.assert(property, { seed: 6, numRuns: 200 });
});

test("both casts to float8 round to the nearest code, and a tie to the even one", () => {
  for (const kernels of [createPlainKernels(8192), createWasmKernels(8192)]) {
    const floats = new Float32Array(kernels.arena.buffer, kernels.arena.byteOffset, 1024);
    kernels.arena.set(
      Array.from({ length: 127 }, (_, code) => code),
      4096,
    );
    kernels.convert("cast", "float8_e4m3fn", "float32", 0, 4096, 127);
    const cases = Array.from({ length: 126 }, (_, code) => {
      const middle = (floats[code] + floats[code + 1]) / 2;
      const even = code + (code % 2);
      return [
        [-floats[code], 128 + code],
        [middle * 0.999999, code],
        [middle, even],
        [middle * 1.000001, code + 1],
      ];
    }).flat();
    floats.set(cases.map(([value]) => value));
    kernels.convert("cast", "float32", "float8_e4m3fn", 4096, 0, cases.length);
    expect([...kernels.arena.subarray(4096, 4096 + cases.length)]).toEqual(cases.map(([, code]) => code));
  }
});

test("a block's summary does not depend on how its matrix was tiled", async () => {
  const statistic = fc.constantFrom("greatest-magnitude" as const, "sum-of-squares" as const);
  const [sizes, memory] = [fc.tuple(length, length, length, length), fc.constantFrom(1024, 2 ** 20)];
  const property = fc.asyncProperty(
    sizes,
    statistic,
    memory,
    async ([rows, half, height, width], statistic, memory) => {
      const columns = 2 * half;
      const data = wave(rows * columns, 1).map((value) => Math.round(100 * value));
      const across = Math.ceil(columns / width);
      const expected = new Float32Array(Math.ceil(rows / height) * across);
      for (const [index, value] of data.entries()) {
        const at = Math.floor(index / columns / height) * across + Math.floor((index % columns) / width);
        expected[at] =
          statistic === "sum-of-squares" ? expected[at] + value ** 2 : Math.max(expected[at], Math.abs(value));
      }
      const how = { statistic, block: [height, width] };
      const [found] = blockSummaries("x", over(data, [rows, columns]), how, ["float32"], (value, view, at) =>
        view.setFloat32(at, value, true),
      );
      expect(await read(found, { memory })).toEqual(expected);
    },
  );
  await fc.assert(property, { seed: 7, numRuns: 30 });
});

test("any view of an MXFP4 matrix holds its codes' values times their powers of two", async () => {
  const values = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6];
  const codes = Uint8Array.from({ length: 5 * 48 }, (_, index) => 37 * index);
  const exponents = Uint8Array.from({ length: 5 * 3 }, (_, index) => 17 * index);
  const expected = Float32Array.from(
    { length: 5 * 96 },
    (_, at) => values[(codes[at >> 1] >> (4 * (at % 2))) & 15] * 2 ** (exponents[at >> 5] - 127),
  );
  const matrix = fromMxfp4("x", over(codes, [5, 48], { dtype: "uint8" }), over(exponents, [5, 3], { dtype: "uint8" }));
  for (const [index, view] of VIEWS.entries()) {
    const memory = index % 2 ? 1024 : 2 ** 20;
    expect(await read(view(matrix), { memory })).toEqual(await read(view(over(expected, [5, 96]))));
  }
});
