// The structural transforms, against arrays that hold every element.
import assert from "node:assert/strict";
import { expect, test } from "vitest";
import { RestitchError } from "../../src/errors.ts";
import { fitsIn, rowMajorStrides, volume } from "../../src/tensor/box.ts";
import { ChunksInFiles } from "../../src/tensor/chunks.ts";
import { concat, narrow, reshape, select, split, stack } from "../../src/tensor/compose.ts";
import { selectionOf } from "../../src/tensor/deferred.ts";
import { Footprint } from "../../src/tensor/footprint.ts";
import { assemble, mergeAxes, permute, slice, splitAxis } from "../../src/tensor/primitives.ts";
import { cast, symbolic, Tensor, withListedPieces } from "../../src/tensor/tensor.ts";
import { substitute } from "../../src/tensor/trace.ts";
import { dot, forSeeds, indexesOf, seeded } from "../support/random.ts";

/** For each element, the label of every source element that a piece puts there. */
function holdersOf({ shape, pieces }) {
  const strides = rowMajorStrides(shape);
  const holders = Array.from({ length: volume(shape) }, () => []);
  for (const piece of pieces) {
    assert(fitsIn(piece, shape) && volume(piece.size) > 0);
    for (const index of indexesOf(piece.size)) {
      const label = `${piece.source.name}${piece.source.id ?? ""}:${piece.start + dot(index, piece.strides)}`;
      holders[dot(piece.offset, strides) + dot(index, strides)].push(label);
    }
  }
  return holders;
}

const labelsOf = (tensor) => holdersOf(tensor).map(String);
const build = (shape, at) => ({ shape, values: indexesOf(shape).map(at) });
const at = ({ shape, values }, index) => values[dot(index, rowMajorStrides(shape))];
const divisorOf = (random, number) =>
  random.pick(Array.from({ length: number }, (_, less) => less + 1).filter((each) => number % each === 0));

/** Each takes a tensor and its naive twin, and gives the next pair. */
const STEPS = {
  slice(random, tensor, naive) {
    const box = random.box(tensor.shape);
    const moved = (index) => index.map((each, axis) => each + box.offset[axis]);
    return [slice(tensor, box), build(box.size, (index) => at(naive, moved(index)))];
  },
  permute(random, tensor, naive) {
    const order = random.shuffled(tensor.shape.keys());
    const back = (index) => index.map((_, axis) => index[order.indexOf(axis)]);
    const shape = order.map((axis) => naive.shape[axis]);
    return [permute(tensor, order), build(shape, (index) => at(naive, back(index)))];
  },
  splitAxis(random, tensor, { shape, values }, axis) {
    const outer = divisorOf(random, shape[axis]);
    const lengths = [outer, shape[axis] / outer];
    return [splitAxis(tensor, axis, ...lengths), { shape: shape.toSpliced(axis, 1, ...lengths), values }];
  },
  mergeAxes(_, tensor, { shape, values }, axis) {
    if (axis + 1 === shape.length) return undefined;
    return [mergeAxes(tensor, axis), { shape: shape.toSpliced(axis, 2, shape[axis] * shape[axis + 1]), values }];
  },
  assemble(random, tensor, naive) {
    const parts = random.tiling(tensor.shape, 2).map((box) => ({ tensor: slice(tensor, box), offset: box.offset }));
    return [assemble(tensor.dtype, tensor.shape, parts), naive];
  },
  reshape(random, tensor, { values }) {
    const shape = [];
    for (let axes = random.int(0, 3); axes > 0; axes--) shape.push(divisorOf(random, values.length / volume(shape)));
    shape.push(values.length / volume(shape));
    return [reshape(tensor, shape), { shape, values }];
  },
  select(random, tensor, naive, axis) {
    const chosen = random.int(0, naive.shape[axis] - 1);
    const shape = naive.shape.toSpliced(axis, 1);
    return [select(tensor, axis, chosen), build(shape, (index) => at(naive, index.toSpliced(axis, 0, chosen)))];
  },
  rotate(random, tensor, naive, axis) {
    const length = naive.shape[axis];
    const first = random.int(0, length);
    const [front, empty, back] = split(tensor, axis, [first, 0, length - first]);
    const from = (index) => index.with(axis, (index[axis] + first) % length);
    return [concat([back, empty, front], axis), build(naive.shape, (index) => at(naive, from(index)))];
  },
  stack(random, tensor, naive) {
    if (naive.values.length > 200) return undefined;
    const axis = random.int(0, naive.shape.length);
    const shape = naive.shape.toSpliced(axis, 0, 2);
    return [stack([tensor, tensor], axis), build(shape, (index) => at(naive, index.toSpliced(axis, 1)))];
  },
};

const randomShape = (random) => Array.from({ length: random.int(1, 3) }, () => random.pick([1, 2, 3, 4, 6, 8]));

/** As a DCP's reader gives it. */
function inChunks(random) {
  const shape = randomShape(random);
  const boxes = random.tiling(shape, 3);
  const chunkAt = (number) => ({ ...boxes[number], place: { position: number, length: 1 } });
  const chunks = new ChunksInFiles(
    { name: "x", dtype: "float32", shape },
    boxes.map(() => ({})),
    { chunkAt },
  );
  return new Tensor("float32", shape, [selectionOf(chunks)]);
}

function randomChain(random, origin = symbolic("x", "float32", randomShape(random))) {
  let pair = [origin, { shape: origin.shape, values: labelsOf(origin) }];
  for (let steps = random.int(1, 7); steps > 0 && pair[0].shape.length > 0; steps--) {
    pair = random.pick(Object.values(STEPS))(random, ...pair, random.int(0, pair[0].shape.length - 1)) ?? pair;
  }
  return { origin, tensor: pair[0], naive: pair[1] };
}

test("random chains of transforms put every element where naive ones do", () =>
  forSeeds(700, (random) => {
    const { tensor, naive } = randomChain(random);
    assert.deepEqual(tensor.shape, naive.shape);
    assert.deepEqual(labelsOf(tensor), naive.values);
  }));

test("deferred pieces stay so through those chains, and come from just the chunks that they name", async () => {
  let stayed = 0;
  await forSeeds(500, (random) => {
    const { tensor, naive } = randomChain(random, inChunks(random));
    assert.deepEqual(labelsOf(tensor), naive.values);
    if (!tensor.deferred) return;
    stayed++;
    const named = tensor.deferred.flatMap(({ chunks, numbers }) =>
      Array.from(numbers ?? chunks.files.keys(), (number) => chunks.firstId + number),
    );
    assert.deepEqual(new Set(tensor.pieces.map(({ source }) => source.id)), new Set(named));
  });
  expect(stayed).toBeGreaterThan(490);
});

test("deferred pieces are those that listing gives, in the same order", () =>
  forSeeds(300, (random, seed) => {
    const origin = inChunks(random);
    const [deferred, listed] = [origin, withListedPieces(origin)].map((tensor) =>
      randomChain(seeded(seed), tensor).tensor.pieces.map((piece) => ({ ...piece, source: piece.source.id })),
    );
    assert.deepEqual(deferred, listed);
  }));

test("a footprint meets just the tensors whose range of some source overlaps its own", async () => {
  const rangesOf = ({ pieces }) =>
    pieces.map(({ source, start, size, strides }) => {
      const last =
        start +
        dot(
          size.map((length) => length - 1),
          strides,
        );
      return { id: source.id, start, last };
    });
  const outcomes = new Set();
  await forSeeds(500, (random) => {
    const origin = inChunks(random);
    const [asked, ...written] = Array.from({ length: 4 }, () => {
      const { tensor } = randomChain(random, slice(origin, random.box(origin.shape)));
      return random.chance(0.3) ? new Tensor(tensor.dtype, tensor.shape, tensor.pieces) : tensor;
    });
    const taken = written.flatMap(rangesOf);
    const meets = rangesOf(asked).some((a) =>
      taken.some((b) => a.id === b.id && a.start <= b.last && b.start <= a.last),
    );
    assert.equal(new Footprint(written).meets(asked), meets);
    outcomes.add(meets);
  });
  expect(outcomes.size).toBe(2);
});

test("substitute finds each element in an array with any strides", () =>
  forSeeds(400, (random) => {
    const { origin, tensor, naive } = randomChain(random);
    const content = { source: { name: "y" }, start: random.int(0, 5), strides: random.layout(origin.shape).strides };
    const pieces = tensor.pieces.flatMap((piece) => substitute(piece, origin.shape, content));
    const places = indexesOf(origin.shape).map((index) => `y:${content.start + dot(index, content.strides)}`);
    assert.deepEqual(
      labelsOf({ shape: tensor.shape, pieces }),
      naive.values.map((label) => places[label.slice(2)]),
    );
  }));

test("reordering the rows of a large matrix by head takes a piece for each half of a head", () => {
  const byHalf = reshape(symbolic("q", "float32", [8192, 8192]), [64, 64, 2, 8192]);
  expect(reshape(permute(byHalf, [0, 2, 1, 3]), [8192, 8192]).pieces.length).toBeLessThanOrEqual(128);
});

test("an empty tensor has no pieces, whatever is done to it", () => {
  const empty = narrow(symbolic("x", "float32", [4, 6]), 0, 4, 0);
  expect(reshape(permute(concat([empty, empty], 1), [1, 0]), [3, 0, 5])).toMatchObject({
    shape: [3, 0, 5],
    pieces: [],
  });
});

const matrix = symbolic("x", "float32", [4, 6]);

test.each([
  ["a box outside", () => slice(matrix, { offset: [2, 0], size: [3, 6] })],
  ["a repeated axis", () => permute(matrix, [0, 0])],
  ["an uneven split", () => splitAxis(matrix, 1, 4, 1.5)],
  ["a merge past the last axis", () => mergeAxes(matrix, 1)],
  ["a part outside", () => assemble("float32", [4, 6], [{ tensor: matrix, offset: [1, 0] }])],
  ["mixed dtypes", () => concat([matrix, cast(matrix, "float16")], 0)],
  ["unequal shapes", () => concat([matrix, permute(matrix, [1, 0])], 0)],
  ["parts that do not add up", () => split(matrix, 0, [1, 2])],
  ["another count", () => reshape(matrix, [5, 5])],
])("refuses %s", (_, transform) => expect(transform).toThrow(RestitchError));
