import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, test } from "vitest";
import { runRanks } from "../../src/comm/local.ts";
import { CASES, RANKS } from "./conformance.ts";

describe("conformance", () => {
  test.each(Object.keys(CASES))("%s", (name) => runRanks(RANKS, CASES[name], { timeout: 20_000 }));
});

describe("runRanks", () => {
  test.each([1, 2, 3, 8, 13])("returns the results of %i ranks in order", async (size) => {
    const results = await runRanks(size, (group) => group.allGather(group.rank).then((all) => all[group.rank]));
    expect(results).toEqual([...Array(size).keys()]);
  });

  test("gathers from a thousand ranks", async () => {
    const results = await runRanks(1000, (group) => group.gather(group.rank, 999));
    expect(results[999]).toEqual([...Array(1000).keys()]);
  });

  test("a rank that throws fails the others, in sub-groups too", async () => {
    const bug = new TypeError("oops");
    const seen = [];
    const job = runRanks(4, async (group) => {
      const pair = await group.split(group.rank >> 1);
      await group.barrier();
      if (group.rank === 3) throw bug;
      await (group.rank === 2 ? pair : group).barrier().catch((error) => seen.push(error.message));
    });
    await expect(job).rejects.toBe(bug);
    expect(seen).toEqual(Array(3).fill(expect.stringMatching(/failed on rank \d: oops/)));
  });

  test("throws the cause, even when its echo comes first", async () => {
    const bug = new Error("oops");
    const job = runRanks(2, async (group) => {
      if (group.rank === 0) return group.barrier();
      await group.close();
      await sleep(10);
      throw bug;
    });
    await expect(job).rejects.toBe(bug);
  });

  test("a rank that returns early fails those who wait for it in a sub-group", async () => {
    const job = runRanks(3, async (group) => {
      const copy = await group.duplicate();
      if (group.rank !== 1) await copy.barrier();
    });
    await expect(job).rejects.toThrow("rank 1 closed the group before barrier");
  });

  test.each([0, 3])("silent rank %i ends in a timeout that names the operation", async (silent) => {
    const main = (group) => (group.rank === silent ? new Promise(() => {}) : group.allGather(1));
    const message = expect.stringMatching(`allGather timed out after 0.05 s, with rank \\d waiting for rank \\d`);
    await expect(runRanks(4, main, { timeout: 50 })).rejects.toMatchObject({ code: "timeout", message });
  });

  test("an endless timeout does not fire", async () => {
    const main = (group) => sleep(group.rank * 10).then(() => group.broadcast("ok"));
    expect(await runRanks(2, main, { timeout: Infinity })).toEqual(["ok", "ok"]);
  });

  test("refuses a bad rank count or timeout", async () => {
    await expect(runRanks(0, () => {})).rejects.toMatchObject({ code: "invalid" });
    await expect(runRanks(1, () => {}, { timeout: 0 })).rejects.toMatchObject({ code: "invalid" });
  });
});
