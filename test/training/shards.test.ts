import fc from "fast-check";
import { expect, test } from "vitest";
import { joinShards, meshBox, shard } from "../../src/index.ts";
import { count, indexesOf } from "./support.ts";

test("a flat range of a box is a few boxes that hold the same elements, in order", () => {
  const sizes = fc.array(fc.integer({ min: 1, max: 4 }), { maxLength: 4 });
  const property = fc.property(sizes, fc.nat(), fc.nat(), (size, a, b) => {
    const [shape, offset] = [size.map((length) => length + 2), size.map(() => 1)];
    const range = [a, b].map((at) => at % (count(size) + 1)).sort((x, y) => x - y);
    const { parts } = shard(Int32Array.from(indexesOf(shape, { offset, size }).slice(...range)), {
      shape,
      offset,
      size,
      range,
    });
    expect(parts.length).toBeLessThanOrEqual(Math.max(1, 2 * size.length - 1));
    expect(parts.reduce((sum, { data }) => sum + data.length, 0)).toBe(range[1] - range[0]);
    for (const part of parts) expect([...part.data]).toEqual(indexesOf(shape, part));
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});

test.each([
  [() => shard(new Float32Array(5), { shape: [2, 3] }), "size [2, 3] has 6 elements, and its array 5"],
  [() => shard(new Float32Array(6), { shape: [2, 3], offset: [1, 0], size: [2, 3] }), "[1:3, 0:3] is not inside"],
  [() => shard(new Float32Array(3), { shape: [2, 3], range: [4, 7] }), "range [4, 7) is not inside"],
  [() => shard(new Float32Array(1), { shape: [2], dtype: "bfloat16" }), "held in a Uint16Array, not a Float32Array"],
  [() => shard([1, 2], { shape: [2] }), "must be a typed array"],
  [() => joinShards([1, 2].map((n) => shard(new Int8Array(n), { shape: [n] }))), "same dtype and global shape"],
  [() => meshBox([4], { mesh: [2], placements: [{ shard: 1 }], rank: 0 }), "has no axis 1"],
  [() => meshBox([4], { mesh: [2], placements: ["replicate"], rank: 2 }), "has no rank 2"],
])("a wrong layout is refused: %#", (make, message) => expect(make).toThrow(message));

test("a mesh cuts as torch.chunk does, one dimension after another", () => {
  const boxes = (shape, mesh, placements) =>
    Array.from({ length: count(mesh) }, (_, rank) => meshBox(shape, { mesh, placements, rank })).map(
      ({ offset, size }) => `${offset}+${size}`,
    );
  expect(boxes([5], [4], [{ shard: 0 }])).toEqual(["0+2", "2+2", "4+1", "5+0"]);
  expect(boxes([5], [2, 2], [{ shard: 0 }, { shard: 0 }])).toEqual(["0+2", "2+1", "3+1", "4+1"]);
  expect(boxes([2, 3], [2, 2], ["replicate", { shard: -1 }])).toEqual(["0,0+2,2", "0,2+2,1", "0,0+2,2", "0,2+2,1"]);
});
