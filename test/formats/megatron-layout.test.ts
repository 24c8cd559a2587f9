import path from "node:path";
import { describe, expect, test } from "vitest";
import { readBuffer } from "../../src/engine/read.ts";
import { coalesce, fitBuckets, layOutBuckets, ownedRanges } from "../../src/formats/megatron/buckets.ts";
import { ownedParameters } from "../../src/formats/megatron/ownership.ts";
import { stageLengths } from "../../src/formats/megatron/pipeline.ts";
import { rankFolderName, savingRanks } from "../../src/formats/megatron/ranks.ts";
import { joinShards, shardOf } from "../../src/tensor/layouts/tensor-parallel.ts";
import { counting } from "../support/checkpoints.ts";
import { fixture, readJson } from "../support/fixtures.ts";

const recordOf = (name) => readJson(path.join(fixture(`megatron/${name}`).folder, "megatron.json"));
const valuesOf = async (tensor) => [...new Float32Array(await readBuffer("tensor", tensor))];

describe("buckets", () => {
  test.each([
    ["torch-dp2", 2, 900],
    ["torch-dp3-same-state", 3, 900],
    ["torch-pp2-vpp2-tied", 1, undefined],
  ])("lie where Megatron put them in %s", (name, ranks, bucketSize) => {
    const { placement, layout } = recordOf(name);
    for (const real of placement.flatMap(({ buffers }) => buffers)) {
      const parameters = real
        .flatMap(({ params }) => Object.entries<string>(params))
        .map(([name, range]) => {
          const [start, end] = range.split(":").map(Number);
          return { name, count: end - start, ownBucket: layout.pp > 1 && name.startsWith("embedding.") };
        })
        .reverse();
      const buckets = layOutBuckets(parameters, { ranks, bucketSize });
      const described = buckets.map(({ length, paddedLength, members }, index) => {
        const base = buckets.slice(0, index).reduce((sum, bucket) => sum + bucket.paddedLength, 0);
        const ranges = members.map(({ parameter: it, start }) => [
          it.name,
          `${base + start}:${base + start + it.count}`,
        ]);
        return { start: base, numel: paddedLength, numel_unpadded: length, params: Object.fromEntries(ranges) };
      });
      expect(described).toEqual(real);
      const lengths = buckets.map(({ length }) => length);
      expect(coalesce(fitBuckets(parameters, lengths, 64))).toEqual(coalesce(buckets));
      expect(fitBuckets(parameters, lengths.with(-1, lengths.at(-1) - 1), 64)).toBeUndefined();
    }
  });

  test("are shared out in equal slices that cut across parameters", () => {
    const [a, b] = [{ count: 100 }, { count: 130 }];
    const [bucket] = layOutBuckets([a, b], { ranks: 3 });
    expect(bucket).toMatchObject({ length: 292, paddedLength: 384 });
    expect([0, 1, 2].map((rank) => ownedRanges(bucket, rank, 3))).toEqual([
      [{ parameter: b, start: 0, length: 128, inSlice: 0 }],
      [
        { parameter: b, start: 128, length: 2, inSlice: 0 },
        { parameter: a, start: 0, length: 64, inSlice: 64 },
      ],
      [{ parameter: a, start: 64, length: 36, inSlice: 0 }],
    ]);
  });
});

test("layer-wise owners are dealt smallest first, back and forth, and experts on their own", () => {
  const groups = [
    [{ count: 5 }, { count: 3 }, { count: 4, expertParallel: true }],
    [{ count: 1 }, { count: 2 }, { count: 9 }],
  ];
  const counts = (rank, ranks) =>
    ownedParameters(groups, { rank, ranks }, { rank: 0, ranks: 1 }).map((group) => group.map(({ count }) => count));
  expect(counts(0, 2)).toEqual([
    [4, 5],
    [1, 9],
  ]);
  expect(counts(1, 2)).toEqual([[3, 4], [2]]);
  expect(counts(0, 1)).toEqual([
    [5, 3, 4],
    [1, 2, 9],
  ]);
});

test.each([
  [8, 2, 2, {}, [2, 2, 2, 2]],
  [5, 2, 1, {}, undefined],
  [9, 4, 1, { first: 1, last: 2 }, [1, 3, 3, 2]],
  [6, 2, 2, { first: 2 }, [1, 2, 1, 2]],
  [6, 4, 1, { countsEmbedding: true, countsLoss: true }, [1, 2, 2, 1]],
  [7, 2, 2, { layout: "Et*3|(tt|)*2L" }, [3, 2, 2, 0]],
])("%i layers over PP %i and VPP %i with %j", (layers, pp, vpp, uneven, lengths) => {
  expect(stageLengths(layers, pp, vpp, uneven)).toEqual(lengths);
});

test("experts with a TP of their own are saved by a diagonal of ranks", () => {
  const degrees = { tp: 2, pp: 1, vpp: 1, ep: 2, etp: 1, dp: 1 };
  expect(savingRanks(degrees).map((rank) => rankFolderName(rank, degrees))).toEqual([
    "mp_rank_00_000",
    "mp_rank_01_001",
  ]);
});

test.each([
  ["gate and up", [1, 1], [0, 1, 2, 3, 8, 9, 10, 11]],
  ["unequal parts", [2, 1, 1], [0, 1, 2, 3, 8, 9, 12, 13]],
])("each part of fused %s is cut on its own", async (_, parts, first) => {
  const [whole, cut] = [counting([8, 2]), { axis: 0, parts }];
  const shards = [0, 1].map((rank) => shardOf(whole, cut, rank, 2));
  expect(await valuesOf(shards[0])).toEqual(first);
  expect(await valuesOf(joinShards([...shards.entries()], cut, 2))).toEqual(await valuesOf(whole));
});
