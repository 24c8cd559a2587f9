import fs from "node:fs";
import path from "node:path";
import { Checkpointer, joinShards, meshBox, runRanks, shard } from "../../src/index.ts";
import { itemSize } from "../../src/tensor/dtype.ts";

export const count = (shape) => shape.reduce((a, b) => a * b, 1);

/** The row-major indexes, in the whole tensor, of a box's elements. */
export function indexesOf(shape, { offset, size }) {
  return shape.reduce(
    (outer, length, axis) =>
      outer.flatMap((index) => Array.from({ length: size[axis] }, (_, at) => index * length + offset[axis] + at)),
    [0],
  );
}

const along = (shape, axis, { rank, size }) => meshBox(shape, { mesh: [size], placements: [{ shard: axis }], rank });
const flat = (length, rank, size) => {
  const box = along([length], 0, { rank, size });
  return [box.offset[0], box.offset[0] + box.size[0]];
};

/** Ways to cut a shape, each giving one rank's boxes. */
export const CUTS = {
  whole: (shape) => [{ offset: shape.map(() => 0), size: shape }],
  rows: (shape, group) => [along(shape, 0, group)],
  columns: (shape, group) => [along(shape, -1, group)],
  flat: (shape, { rank, size }) => [{ ...CUTS.whole(shape)[0], range: flat(count(shape), rank, size) }],
  "flat within columns": (shape, { rank, size }) => {
    const columns = size % 2 === 0 ? 2 : 1;
    const box = along(shape, -1, { rank: rank % columns, size: columns });
    return [{ ...box, range: flat(count(box.size), Math.floor(rank / columns), size / columns) }];
  },
  "two boxes each": (shape, { rank, size }) =>
    [rank, rank + size].map((each) => along(shape, 0, { rank: each, size: 2 * size })),
  "rows, repeated": (shape, { rank, size }) => [along(shape, 0, { rank: rank % 2, size: Math.min(size, 2) })],
};

/** One rank's shard of the tensor whose element `i` is `first + i`; with no `first`, one of -1s to load into. */
export function counting(shape, cut, group, first?) {
  const boxes = CUTS[shape.length === 0 ? "whole" : cut](shape, group);
  return joinShards(
    boxes.map((box) => {
      const indexes = indexesOf(shape, box).slice(...(box.range ?? []));
      return shard(
        Float32Array.from(indexes, (index) => (first === undefined ? -1 : first + index)),
        { shape, ...box },
      );
    }),
  );
}

/** Runs `main(checkpointer, group)` on each rank. */
export function job(ranks, run, main, options = {}) {
  return runRanks(ranks, async (group) => {
    await using checkpointer = new Checkpointer(run, { group, sync: false, ...options });
    return await main(checkpointer, group);
  });
}

/** The error that a call throws. */
export const failure = (call) =>
  call.then(
    () => Promise.reject(new Error("it did not fail")),
    (error) => error,
  );

export const trackerOf = (run) => fs.readFileSync(path.join(run, "latest_checkpointed_iteration.txt"), "utf8");

export const stepsOf = (run) => fs.readdirSync(run).filter((name) => !name.startsWith("latest"));

/** A rank's rows of a tensor that a fixture describes, as bytes. The ranks' bytes, end to end, are the tensor. */
export function rowsOf({ dtype, shape }, group) {
  const box = shape.length === 0 ? { size: [] } : along(shape, 0, group);
  return shard(new Uint8Array(count(box.size) * itemSize(dtype)), { dtype, shape, ...box });
}

export function joinedBytes(shards) {
  const distinct = shards[0].shape.length === 0 ? shards.slice(-1) : shards;
  return Buffer.concat(distinct.flatMap(({ parts }) => parts.map(({ data }) => data)));
}
