import { expect, test } from "vitest";
import { readBuffer } from "../../src/engine/read.ts";
import { cutApart, cutTogether } from "../../src/tensor/layouts/zero.ts";
import { tensorOf } from "../support/checkpoints.ts";

const PAD = -1;
const partitions = (...ranks) => ranks.map((values) => tensorOf(Float32Array.from(values)));
const read = (tensors) =>
  Promise.all(tensors.map(async (tensor) => [tensor.shape, [...new Float32Array(await readBuffer("t", tensor))]]));

const SHAPES = [[2, 5], [1]];
const WHOLE = [
  [
    [2, 5],
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
  ],
  [[1], [10]],
];

test("10 elements that were padded for 4 ranks are 10 again", async () => {
  const ranks = partitions([0, 1, 2, 10], [3, 4, 5, PAD], [6, 7, 8, PAD], [9, PAD, PAD, PAD]);
  expect(await read(cutApart(ranks, SHAPES))).toEqual(WHOLE);
});

test("a group that was cut as one reads the same with its padding and without", async () => {
  const full = [
    [0, 1, 2, 3],
    [4, 5, 6, 7],
  ];
  expect(await read(cutTogether(2)(partitions(...full, [8, 9, 10, PAD], [PAD, PAD, PAD, PAD]), SHAPES))).toEqual(WHOLE);
  expect(await read(cutTogether(2)(partitions(...full, [8, 9, 10], []), SHAPES))).toEqual(WHOLE);
});

test("a partition of the wrong length is refused, even if the total is right", () => {
  const ranks = partitions([0, 1, 2], [3, 4, 5, 6], [7, 8, 9, 10], []);
  expect(() => cutTogether(2)(ranks, SHAPES)).toThrow(/rank 0's partition has shape \[3\]/);
  expect(() => cutApart(ranks, SHAPES)).toThrow(/rank 0's partition has shape \[3\]/);
});
