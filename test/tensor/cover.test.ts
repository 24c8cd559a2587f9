import assert from "node:assert/strict";
import { expect, test } from "vitest";
import { planFiles } from "../../src/engine/plan.ts";
import { tiles } from "../../src/engine/tiles.ts";
import { RestitchError } from "../../src/errors.ts";
import { intersect, rowMajorStrides, volume } from "../../src/tensor/box.ts";
import { split } from "../../src/tensor/compose.ts";
import { exactCover, findCoverFault } from "../../src/tensor/cover.ts";
import { overlaps } from "../../src/tensor/overlaps.ts";
import { symbolic, Tensor } from "../../src/tensor/tensor.ts";
import { dot, forSeeds, indexesOf } from "../support/random.ts";

const { source } = symbolic("x", "float32", [1]).pieces[0];
const pieceOf = (box, from = source) => ({ ...box, source: from, start: 0, strides: rowMajorStrides(box.size) });

function elementsOf({ offset, size }, shape) {
  const strides = rowMajorStrides(shape);
  return indexesOf(size).map((index) => dot(offset, strides) + dot(index, strides));
}

test("a fault is found exactly when some element is not held once, and its region is true", () =>
  forSeeds(800, (random) => {
    const shape = random.shape(4, 5);
    const boxes = random.tiling(shape, 4);
    if (random.chance(0.4)) boxes.pop();
    if (random.chance(0.4)) boxes.push(random.box(shape));
    const counts = new Array(volume(shape)).fill(0);
    for (const box of boxes) for (const element of elementsOf(box, shape)) counts[element]++;

    const fault = findCoverFault(shape, boxes);
    assert.equal(
      fault === undefined,
      counts.every((count) => count === 1),
    );
    if (!fault) return;
    const inside = elementsOf(fault.region, shape).map((element) => counts[element]);
    assert(inside.length > 0 && inside.every((count) => (fault.kind === "gap" ? count === 0 : count > 1)));
  }));

test("of replicas, the first that can be read is kept", () =>
  forSeeds(100, (random) => {
    const shape = random.shape(3, 6);
    const boxes = random.tiling(shape, 3);
    const error = new RestitchError("damaged", "lost");
    const [lost, first, second] = [{ kind: "damaged", error }, source, { ...source }].map((from) =>
      boxes.map((box) => pieceOf(box, from)),
    );
    const kept = exactCover(new Tensor("float32", shape, [...lost, ...first, ...second]));
    assert(kept.length === first.length && kept.every((piece) => first.includes(piece)));
    assert.throws(() => exactCover(new Tensor("float32", shape, [...lost, ...first.slice(1)])), error);
  }));

test("a gap is not made up for by an overlap of the same size", () => {
  const pieces = [0, 1].map((start) => pieceOf({ offset: [start], size: [2] }));
  expect(() => exactCover(new Tensor("float32", [4], pieces), "w", "ckpt")).toThrow(/ckpt: "w": .* overlap in \[1:2\]/);
});

test("overlaps finds each pair that trying all pairs does, once", () =>
  forSeeds(100, (random) => {
    const shape = random.shape(3, 40);
    const boxes = () =>
      random.chance(0.7) ? random.tiling(shape, 7) : Array.from({ length: 30 }, () => random.box(shape));
    const [left, right] = [boxes(), boxes()];
    const text = ([a, b, { offset, size }]) => `${left.indexOf(a)} ${right.indexOf(b)} ${offset} ${size}`;
    const naive = left.flatMap((a) => right.map((b) => [a, b, intersect(a, b)]).filter(([, , shared]) => shared));
    assert.deepEqual(overlaps(left, right).map(text).sort(), naive.map(text).sort());
  }));

/** How many times `job` looks at where a saved piece lies, given `count` of them. */
function workOf(job, count) {
  let looks = 0;
  const pieces = Array.from({ length: count }, (_, index) => {
    const offset = [((index * 7919) % count) * 7, 0];
    const get = () => {
      looks++;
      return offset;
    };
    return Object.defineProperty(pieceOf({ size: [7, 4] }), "offset", { get, enumerable: true });
  });
  // The wanted pieces straddle the saved ones.
  const lengths = [3, ...new Array(count - 1).fill(7), 4];
  job(new Tensor("float32", [7 * count, 4], pieces), lengths);
  return looks;
}

test.each([
  [
    "resharding",
    (tensor, lengths) =>
      planFiles(split(tensor, 0, lengths).map((part) => ({ name: "", segments: [{ name: "", tensor: part }] }))),
  ],
  ["the proof of coverage", (tensor) => exactCover(tensor)],
  ["tiling", (tensor) => [...tiles(tensor, 20)]],
  [
    "matching two layouts",
    ({ pieces }, lengths) =>
      overlaps(
        pieces,
        lengths.map((length, index) => ({ offset: [Math.max(0, 7 * index - 4), 0], size: [length, 4] })),
      ),
  ],
])("%s takes near linear work: 10,000 pieces cost under 20 times what 1,000 do", (_, job) => {
  expect(workOf(job, 10_000)).toBeLessThan(20 * workOf(job, 1000));
});
