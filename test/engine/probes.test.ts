import fc from "fast-check";
import { expect, test } from "vitest";
import { examine } from "../../src/engine/execute.ts";
import { Comparison, NonFiniteScan } from "../../src/engine/probes.ts";
import { readBuffer } from "../../src/engine/read.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { permute } from "../../src/tensor/primitives.ts";
import { cast, tensorOver } from "../../src/tensor/tensor.ts";

function slot(dtype, data, shape = [data.length]) {
  const source = { kind: "stored", dtype, bytes: memoryBytes(data), position: 0, length: data.byteLength };
  return { name: dtype, tensor: tensorOver(source, shape) };
}

async function stored(dtype, values, shape = [values.length]) {
  const { tensor } = slot("float64", Float64Array.from(values));
  return slot(dtype, new Uint8Array(await readBuffer("x", cast(tensor, dtype))), shape);
}

const floats = fc.constantFrom("float16", "bfloat16", "float32", "float64");
const exact = fc.constantFrom(0, -0, 1, -2, 0.5, 3, 96, Number.NaN, Infinity, -Infinity);

test("a comparison agrees with a plain loop, whatever the dtypes, the layout and the tile size", async () => {
  const pairs = fc.array(fc.tuple(exact, exact, fc.nat(3)), { minLength: 120, maxLength: 120 });
  const property = fc.asyncProperty(floats, floats, pairs, fc.constantFrom(0, 1), async (one, other, drawn, atol) => {
    const xs = drawn.map(([x]) => x);
    const ys = drawn.map(([x, y, same]) => (same ? x : y));
    const columns = ys.map((_, index) => ys[(index % 10) * 12 + Math.floor(index / 10)]);
    const turned = { name: "b", tensor: permute((await stored(other, columns, [12, 10])).tensor, [1, 0]) };
    const comparison = new Comparison(await stored(one, xs, [10, 12]), turned, { atol });
    await examine({ probes: [comparison], memory: 1024 });

    const gaps = xs.map((x, i) => (x === ys[i] || Object.is(x, ys[i]) ? 0 : Math.abs(x - ys[i]) || Infinity));
    expect(comparison.count).toBe(gaps.filter((gap) => gap > atol).length);
    expect(comparison.absolute).toEqual({ value: Math.max(...gaps), index: gaps.indexOf(Math.max(...gaps)) });
  });
  await fc.assert(property, { seed: 7, numRuns: 40 });
});

test("64-bit integers and complex numbers are compared exactly", async () => {
  const big = (...values) => slot("int64", BigInt64Array.from(values));
  const complex = (...parts) => slot("complex64", Float32Array.from(parts), [parts.length / 2]);
  const probes = [
    new Comparison(big(1n, 2n ** 60n), big(1n, 2n ** 60n + 1n)),
    new Comparison(complex(1, 1, 3, 8), complex(1, 1, 0, 4)),
  ];
  await examine({ probes });
  expect(probes.map(({ absolute }) => absolute)).toEqual([
    { value: 1, index: 1 },
    { value: 5, index: 1 },
  ]);
  expect(probes[1].relative.value).toBe(1.25);
});

test("a scan finds one value that is not finite, wherever it lies", async () => {
  const kinds = fc.constantFrom(["nan", Number.NaN], ["positive", Infinity], ["negative", -Infinity]);
  const property = fc.asyncProperty(floats, kinds, fc.nat(100), async (dtype, [kind, value], index) => {
    const scan = new NonFiniteScan(await stored(dtype, new Array(101).fill(-60000).with(index, value)));
    await examine({ probes: [scan], memory: 1024 });
    expect(scan[kind]).toEqual({ count: 1, first: index });
    expect(scan.nan.count + scan.positive.count + scan.negative.count).toBe(1);
  });
  await fc.assert(property, { seed: 7, numRuns: 60, examples: [["bfloat16", ["nan", Number.NaN], 100]] });
});

test("worker threads share a comparison", async () => {
  const [a, b] = [0, 1].map(() => new Float32Array(new SharedArrayBuffer(2 ** 22)));
  b[1_000_000] = 2;
  const comparison = new Comparison(slot("float32", a), slot("float32", b));
  await examine({ probes: [comparison], threads: 2, background: true });
  expect([comparison.count, comparison.absolute]).toEqual([1, { value: 2, index: 1_000_000 }]);
});
