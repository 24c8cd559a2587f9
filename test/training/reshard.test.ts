import fs from "node:fs";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { joinShards, planReshard, reshard, runRanks, shard } from "../../src/index.ts";
import { packHoldings } from "../../src/training/holdings.ts";
import { rankPlan } from "../../src/training/reshard/moves.ts";
import { planMoves } from "../../src/training/reshard/plan.ts";
import { scratch } from "../support/scratch.ts";
import { CUTS, counting, failure, job } from "./support.ts";

test("any sharding moves to any other, by either communicator, in small batches", async () => {
  const cut = fc.constantFrom(...Object.keys(CUTS));
  const shapes = fc.array(fc.array(fc.nat(9), { maxLength: 3 }), { minLength: 1, maxLength: 3 });
  const communicators = fc.constantFrom("point-to-point", "broadcast");
  const property = fc.asyncProperty(
    shapes,
    fc.integer({ min: 1, max: 5 }),
    cut,
    cut,
    communicators,
    async (shapes, ranks, from, to, communicator) => {
      await runRanks(ranks, async (group) => {
        const stateOf = (cut, first?) => ({ model: shapes.map((shape) => counting(shape, cut, group, first)) });
        const target = stateOf(to);
        await reshard(stateOf(from, 1), target, { group, communicator, memory: 1024 });
        expect(target).toEqual(stateOf(to, 1));
      });
    },
  );
  await fc.assert(property, { seed: 5, numRuns: 60 });
});

test("a plan lists this rank's read items, moves nothing, and runs many times", async () => {
  await runRanks(2, async (group) => {
    const [source, target] = [counting([4, 6], "rows", group, 0), counting([4, 6], "columns", group)];
    const plan = await planReshard({ w: source }, { w: target }, { group });
    expect(plan.items).toEqual(
      [0, 1].map((sourceRank) => ({
        tensor: "w",
        dtype: "float32",
        offset: [2 * sourceRank, 3 * group.rank],
        size: [2, 3],
        sourceRank,
        sourceOffset: [0, 3 * group.rank],
        file: undefined,
        targetRank: group.rank,
        targetOffset: [2 * sourceRank, 0],
        batch: 0,
      })),
    );
    expect(target).toEqual(counting([4, 6], "columns", group));
    for (const first of [0, 50]) {
      source.parts[0].data.set(counting([4, 6], "rows", group, first).parts[0].data);
      await plan.run();
      expect(target).toEqual(counting([4, 6], "columns", group, first));
    }
  });
});

test("a communicator of one's own gets batches within the budget, each box once, and nothing a rank already has", async () => {
  const memory = 4096;
  const sent = await runRanks(4, async (group) => {
    let total = 0;
    const communicator = async (group, { send, receive }) => {
      const bytesOf = (list) => list.reduce((sum, { bytes }) => sum + bytes.length, 0);
      expect(bytesOf(send) + bytesOf(receive)).toBeLessThanOrEqual(memory);
      total += bytesOf(send);
      await group.exchange({
        send: send.flatMap(({ ranks, bytes }) => ranks.map((rank) => ({ rank, bytes }))),
        receive,
      });
    };
    const source = { w: counting([64, 64], "columns", group, 0), same: counting([64], "whole", group, 0) };
    const target = { w: counting([64, 64], "whole", group), same: counting([64], "rows", group) };
    await reshard(source, target, { group, communicator, memory });
    expect(target.w).toEqual(counting([64, 64], "whole", group, 0));
    return total;
  });
  expect(sent).toEqual([4096, 4096, 4096, 4096]);
});

test("a source on disk is read where it lies, and a file that two ranks see is no trouble", async () => {
  const run = scratch();
  await job(3, run, (it, group) => it.save({ w: counting([6, 4], "rows", group, 0) }, { iteration: 1 }));
  const folders = [
    [".metadata", "__0_0.distcp", "__1_0.distcp"],
    ["__1_0.distcp", "__2_0.distcp"],
  ].map((files) => {
    const folder = scratch();
    for (const file of files) fs.cpSync(`${run}/iter_0000001/${file}`, `${folder}/${file}`);
    return folder;
  });
  await runRanks(2, async (group) => {
    const target = { w: counting([6, 4], "columns", group) };
    const plan = await planReshard(folders[group.rank], target, { group });
    expect(plan.items.map(({ file }) => file)).toEqual(
      [0, group.rank, 1].map((rank, part) => `${folders[rank]}/__${part}_0.distcp`),
    );
    await plan.run();
    expect(target.w).toEqual(counting([6, 4], "columns", group, 0));
  });
});

describe("what cannot be right is one error, on every rank, before anything moves", () => {
  const part = (start, end, length = 4) =>
    shard(new Float32Array(end - start).fill(1), { shape: [length], offset: [start], size: [end - start] });
  const halves = (rank) => ({ w: part(2 * rank, 2 * rank + 2) });
  const whole = (shape, Type = Float32Array) => shard(new Type(shape.reduce((a, b) => a * b)), { shape });

  test.each([
    [
      "a hole",
      (rank) => ({ w: part(3 * rank, 3 * rank + 1) }),
      { w: whole([4]) },
      "no rank's source holds [1:3] of shape [4]",
    ],
    ["a larger target", halves, { w: whole([5]) }, "has float32 [4], and the state wants float32 [5]"],
    ["a smaller target", halves, { w: whole([3]) }, "wants float32 [3]"],
    ["another number of axes", halves, { w: whole([4, 1]) }, "wants float32 [4, 1]"],
    ["another dtype", halves, { w: whole([4], Float64Array) }, "Pass `cast: true`"],
    ["a partial overlap", (rank) => ({ w: part(rank, rank + 3) }), { w: whole([4]) }, "overlap in [1:3]"],
    ["several problems", halves, { w: whole([5]), x: whole([1]), y: whole([1]) }, /\[5\].*"x": no rank's source.*"y"/s],
    ["an empty source", () => ({}), { w: whole([4]) }, "no rank's source has it"],
  ])("%s", async (_, sourceOn, target, message) => {
    const errors = await runRanks(2, (group) =>
      failure(reshard(sourceOn(group.rank), group.rank ? target : {}, { group })),
    );
    for (const error of errors) expect(error.message).toMatch(message);
    expect(target.w.parts[0].data.every((value) => value === 0)).toBe(true);
  });

  test("a target in the source's memory", async () => {
    const data = Float32Array.of(1, 2, 3, 4);
    await expect(reshard({ w: data.subarray(0, 3) }, { w: data.subarray(1) })).rejects.toThrow("share memory");
    await reshard({ w: data }, { w: data });
    expect([...data]).toEqual([1, 2, 3, 4]);
  });

  test("but an empty shard is skipped, and a cast or a part can be asked for", async () => {
    const target = new Float64Array(2);
    const wanted = { w: shard(target, { shape: [4], offset: [1], size: [2] }) };
    const plan = await planReshard({ w: joinShards([part(0, 3), part(2, 2)]) }, wanted, { cast: true });
    await plan.run();
    expect([plan.items.length, ...target]).toEqual([1, 1, 1]);
  });
});

function plansOf(ranks) {
  const sides = ranks.map(({ sources, targets }) => ({
    sources: packHoldings(sources),
    targets: packHoldings(targets),
  }));
  const { common, shares } = planMoves(sides, { memory: 1024, cast: false });
  return shares.map((share) => rankPlan(common, share));
}

test("each of 4,096 ranks gets only its own part of the plan", () => {
  const holding = (start, end) => [
    { name: "w", dtype: "float32", shape: [8192], boxes: [{ offset: [start], size: [end - start] }] },
  ];
  const ranks = Array.from({ length: 4096 }, (_, rank) => ({
    sources: holding(2 * rank, 2 * rank + 2),
    targets: holding(2 * rank + 1, Math.min(8192, 2 * rank + 3)),
  }));
  const plans = plansOf(ranks);
  expect(
    new Set(plans.slice(1, -1).map(({ sends, fills, batches }) => `${sends.length} ${fills.length} ${batches}`)),
  ).toEqual(new Set(["1 1 1"]));
});

test("tensors that are cut alike are routed once, and replicas still take turns to send", () => {
  const holding = (name, start, length) => ({
    name,
    dtype: "float32",
    shape: [2],
    boxes: [{ offset: [start], size: [length] }],
  });
  const swapped = [0, 1].map((rank) => ({
    sources: ["a", "b", "c"].map((name) => holding(name, name === "c" ? 1 - rank : rank, 1)),
    targets: ["a", "b", "c"].map((name) => holding(name, 1 - rank, 1)),
  }));
  const [a, b, c] = plansOf(swapped)[0].fills;
  expect(b.parts).toBe(a.parts);
  expect([a, c].map(({ parts }) => parts[0].from.rank)).toEqual([1, 0]);

  const whole = ["a", "b"].map((name) => holding(name, 0, 2));
  const replica = { sources: whole, targets: [] };
  const plans = plansOf([replica, replica, { sources: [], targets: whole }]);
  expect(plans.map(({ sends }) => Array.from(sends, ({ name }) => name))).toEqual([["a"], ["b"], []]);
});
