import fs from "node:fs";
import path from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, test, vi } from "vitest";
import { Checkpointer, open, runRanks, shard } from "../../src/index.ts";
import { localStorage } from "../../src/storage/local.ts";
import { memoryStorage } from "../support/memory-storage.ts";
import { scratch } from "../support/scratch.ts";
import { counting, failure, job, stepsOf, trackerOf } from "./support.ts";

const stateOf = (group, first?) => ({ model: { w: counting([6, 5], "rows", group, first) }, step: first ?? -1 });

async function expectLoads(run, first, options = {}) {
  await job(
    3,
    run,
    async (checkpointer, group) => {
      const state = stateOf(group);
      await checkpointer.load(state);
      expect(state).toEqual(stateOf(group, first));
    },
    options,
  );
}

/** The file system, with `before(operation, path)` awaited ahead of each change. */
function watched(before) {
  const wrap =
    (name) =>
    async (file, ...rest) => {
      await before(name, name === "rename" ? rest[0] : file);
      return localStorage[name](file, ...rest);
    };
  return {
    ...localStorage,
    ...Object.fromEntries(["create", "rename", "remove", "syncFolder"].map((it) => [it, wrap(it)])),
  };
}

describe("what a save writes", () => {
  test("a step has a data file and extra state for each rank, and an index", async () => {
    const run = path.join(scratch(), "new/run");
    await job(2, run, (it, group) => it.save({ ...stateOf(group, 0), extraState: {} }, { iteration: 10 }), {
      sync: true,
    });
    expect(fs.readdirSync(run, { recursive: true }).sort()).toEqual([
      "iter_0000010",
      ...[".metadata", "__0_0.distcp", "__1_0.distcp", "extra_state"].map((name) => `iter_0000010/${name}`),
      ...[0, 1].map((rank) => `iter_0000010/extra_state/extra_state_rank_${rank}.pt`),
      "latest_checkpointed_iteration.txt",
    ]);
    expect(trackerOf(run)).toBe("10");
  });

  test("replicas are written once, by the ranks with least else to write", async () => {
    const run = scratch();
    await job(3, run, (checkpointer, { rank }) => {
      const model = Object.fromEntries([4, 2, 1, 1].map((units, at) => [`w${at}`, new Uint8Array(units * 1e5)]));
      return checkpointer.save({ model, own: rank === 0 ? new Uint8Array(4e5) : undefined }, { iteration: 1 });
    });
    const units = [0, 1, 2].map((rank) => fs.statSync(`${run}/iter_0000001/__${rank}_0.distcp`).size / 1e5);
    expect(units.map(Math.floor)).toEqual([4, 4, 4]);
  });

  test("a release holds the model alone, and loads only that", async () => {
    const run = scratch();
    await job(2, run, (checkpointer, group) => checkpointer.save(stateOf(group, 7), { iteration: "release" }));
    expect([stepsOf(run), trackerOf(run)]).toEqual([["release"], "release"]);
    await job(1, run, async (checkpointer, group) => {
      const state = { ...stateOf(group), optimizer: { lr: 1 }, extraState: { at: 0 } };
      expect(await checkpointer.load(state)).toMatchObject({ iteration: 0, release: true, missing: [], unused: [] });
      expect(state).toMatchObject({ model: stateOf(group, 7).model, step: -1 });
    });
  });

  test("several optimizers are merged, with options under each parameter", async () => {
    const run = scratch();
    const optimizer = (name, lr) => ({
      state: { [name]: { step: lr, exp_avg: Float32Array.of(lr) } },
      param_groups: [{ lr, params: [name] }],
    });
    await job(2, run, (it) => it.save({ optimizer: [optimizer("a.w", 1), optimizer("b", 2)] }, { iteration: 1 }));
    await using saved = await open(run);
    expect(Object.fromEntries(saved.objects)).toEqual({
      "optimizer.param_groups.a.w.lr": 1,
      "optimizer.param_groups.b.lr": 2,
    });
    await job(1, run, async (checkpointer) => {
      const state = { optimizer: [optimizer("b", 0), optimizer("a.w", 0)] };
      await checkpointer.load(state);
      expect(state.optimizer).toEqual([optimizer("b", 2), optimizer("a.w", 1)]);
      const regrouped = { optimizer: [{ param_groups: [{ lr: 0, params: ["a.w", "b"] }] }] };
      await expect(checkpointer.load(regrouped)).rejects.toThrow("differs from optimizer.param_groups.a.w.lr");
    });
  });

  test("a caller's own storage holds the run", async () => {
    const storage = memoryStorage();
    const save = async (checkpointer, group) => {
      for (const iteration of [1, 2, 2]) await checkpointer.saveAsync(stateOf(group, iteration), { iteration });
    };
    await job(2, "bucket/run", save, { storage, keep: 1 });
    expect([...(await storage.list("bucket/run")).keys()].sort()).toEqual([
      "iter_0000002",
      "latest_checkpointed_iteration.txt",
    ]);
    await expectLoads("bucket/run", 2, { storage });
  });

  const half = (offset, length = 2) =>
    shard(new Float32Array(length), { shape: [4], offset: [offset], size: [length] });
  const loop = { a: {} };
  loop.a = loop;
  test.each([
    [() => ({ w: half(0) }), '"w": planning a save failed on rank 0: no rank holds [2:4] of shape [4]'],
    [(rank) => ({ w: half(rank, 3) }), "different shards overlap in [1:3]"],
    [(rank) => ({ w: new Float32Array(1 + rank) }), "float32 [1] on rank 0, and float32 [2] on rank 1"],
    [(rank) => ({ position: rank }), "it differs between ranks 0 and 1. Put it in `extraState`"],
    [(rank) => ({ w: rank ? 1 : new Int8Array(1) }), "it is a tensor on rank 0, but not on 1"],
    [(rank) => ({ a: 1, extraState: rank ? {} : undefined }), "only one has it"],
    [(rank) => ({ when: rank ? new Date() : 1 }), "failed on rank 1: a Date cannot be saved"],
    [() => ({ "a.b": 1, a: { b: 2 } }), "two parts of the state have this one name"],
    [() => ({ optimizer: [{ state: { w: { step: 1 } } }, { state: { w: { step: 1 } } }] }), "one optimizer only"],
    [(rank) => ({ extra_state: { rng: Uint8Array.of(rank) } }), "Call the key extraState"],
    [(rank) => ({ optimizer: { state: { w: { exp_avg: Float32Array.of(rank) } } } }), "only one would be saved"],
    [() => loop, "contains itself"],
    [() => ({}), "no tensor and no value"],
  ])("a state that cannot be right is refused on every rank: %#", async (stateOn, message) => {
    const run = scratch();
    const errors = await job(2, run, (it, { rank }) => failure(it.save(stateOn(rank), { iteration: 1 })));
    for (const error of errors) expect(error.message).toContain(message);
    expect(fs.readdirSync(run)).toEqual([]);
  });

  test("buffers may differ between ranks, and moments are compared once they are no longer zeros", async () => {
    await job(2, scratch(), async (checkpointer, { rank }) => {
      const moment = new Float32Array(3);
      const state = { model: { mean: Float32Array.of(rank) }, optimizer: { state: { w: { exp_avg: moment } } } };
      await checkpointer.save(state, { iteration: 0 });
      moment[2] = 1 + rank;
      await expect(checkpointer.save(state, { iteration: 1 })).rejects.toThrow("differs between ranks 0 and 1");
    });
  });

  test("ranks that do not share the folder are told so", async () => {
    const folders = [scratch(), scratch()];
    const saving = runRanks(2, async (group) => {
      await using checkpointer = new Checkpointer(folders[group.rank], { group, sync: false });
      await checkpointer.save({ w: half(2 * group.rank) }, { iteration: 1 });
    });
    await expect(saving).rejects.toThrow(/does not see __1_0.distcp .* on storage that they share/);
    expect(fs.readdirSync(folders[0])).toEqual([]);
  });

  test("ranks must agree on a valid iteration", async () => {
    await job(2, scratch(), async (checkpointer, { rank }) => {
      await expect(checkpointer.save({ a: 1 }, { iteration: rank })).rejects.toThrow("iteration 0, and rank 1 1");
      await expect(checkpointer.save({ a: 1 })).rejects.toThrow("iteration must be a count");
      await expect(checkpointer.load({ a: 1 }, { iteration: "1" })).rejects.toThrow(`or "release", not '1'`);
    });
  });
});

describe("in a run folder that another job has used", () => {
  const state = () => ({ model: { w: Float32Array.of(1) } });
  async function saveAfter(load, options) {
    const run = scratch();
    await job(1, run, async (it) => {
      for (const iteration of ["release", 10, 20]) await it.save(state(), { iteration });
    });
    const [code] = await job(2, run, async (it) => {
      if (load) await it.load(state(), load(run));
      return it.save(state(), options).catch((error) => error.code);
    });
    return [code, trackerOf(run)];
  }

  test.each([
    ["loaded nothing", undefined, 10],
    ["loaded nothing", undefined, 5],
    ["loaded nothing", undefined, "release"],
    ["fine-tunes", () => ({ finetune: true }), 20],
    ["starts from the release", () => ({ iteration: "release" }), 10],
  ])("a job that %s may not save: %#", async (_, load, iteration) => {
    expect(await saveAfter(load, { iteration })).toEqual(["exists", "20"]);
  });

  test("no job saves over a step that another step links into", async () => {
    const run = scratch();
    await job(1, run, async (it) => {
      for (const iteration of [10, 20]) await it.save(state(), { iteration });
      fs.symlinkSync("../iter_0000010/__0_0.distcp", `${run}/iter_0000020/shared`);
      await expect(it.save(state(), { iteration: 10 })).rejects.toThrow("iter_0000020/shared links to it");
    });
  });

  test("of two new jobs that save one step at once, one wins", async () => {
    const run = scratch();
    const save = () =>
      job(1, run, (it) => it.save(state(), { iteration: 1 })).then(
        () => "saved",
        ({ code }) => code,
      );
    expect((await Promise.all([save(), save()])).sort()).toEqual(["exists", "saved"]);
  });

  test.each([
    ["resumed an older step", () => ({ iteration: 10 }), { iteration: 20 }, "20"],
    ["resumed by a step's path", (run) => ({ from: `${run}/iter_0000010` }), { iteration: 15 }, "15"],
    ["asks to overwrite", undefined, { iteration: 10, overwrite: true }, "10"],
    ["exports a release", () => ({}), { iteration: "release" }, "20"],
  ])("a job that %s saves", async (_, load, options, tracker) => {
    expect(await saveAfter(load, options)).toEqual([undefined, tracker]);
  });
});

describe("the commit", () => {
  test("every file is durable before the step appears, and the step before the tracker moves", async () => {
    const run = scratch();
    const events = [];
    const base = watched(
      (operation, file) => operation !== "create" && events.push(`${operation} ${path.basename(file)}`),
    );
    const create = async (file, size, options) => {
      const sink = await base.create(file, size, options);
      const finish = () => sink.finish().then(() => options.sync && events.push(`durable ${path.basename(file)}`));
      return { ...sink, finish };
    };
    const save = (it, group) => it.save({ ...stateOf(group, 1), extraState: 1 }, { iteration: 1 });
    await job(2, run, save, { storage: { ...base, create }, sync: true });
    const shown = events.indexOf("rename iter_0000001");
    const files = ["__0_0.distcp", "__1_0.distcp", "extra_state_rank_1.pt", ".metadata"];
    expect(events.slice(0, shown)).toEqual(expect.arrayContaining(files.map((file) => `durable ${file}`)));
    const syncRun = `syncFolder ${path.basename(run)}`;
    expect(events.slice(shown + 1, shown + 4)).toEqual([syncRun, "rename latest_checkpointed_iteration.txt", syncRun]);
  });

  test.each([
    ["the same step again", 1],
    ["the next step, keeping one", 2],
  ])("when the storage dies at any point of saving %s, one whole save loads", async (_, iteration) => {
    const outcomes = new Set();
    for (let limit = 0, died = true; died; limit++) {
      const run = scratch();
      await job(2, run, (it, group) => it.save(stateOf(group, 100), { iteration: 1 }));
      let left = limit;
      const storage = watched(() => left-- <= 0 && Promise.reject(new Error("gone")));
      const save = (it, group) => it.saveAsync(stateOf(group, 200), { iteration });
      await job(2, run, save, { storage, keep: 1, overwrite: true }).catch((error) =>
        expect(error.message).toContain("gone"),
      );
      died = left < 0;
      await job(1, run, async (checkpointer, group) => {
        const state = stateOf(group);
        const before = fs.readdirSync(run, { recursive: true });
        expect([1, iteration]).toContain((await checkpointer.load(state)).iteration);
        expect(fs.readdirSync(run, { recursive: true })).toEqual(before);
        expect(state).toEqual(stateOf(group, state.step));
        outcomes.add(state.step);
      });
    }
    expect([...outcomes]).toEqual([100, 200]);
  });

  test("retention keeps the last N, every Nth and the release", async () => {
    const run = scratch();
    const save = async (checkpointer, group) => {
      for (const iteration of ["release", 1, 2, 3, 4, 5, 6, 7, 8])
        await checkpointer.save(stateOf(group, 0), { iteration });
    };
    await job(2, run, save, { keep: 2, keepEvery: 3 });
    expect(stepsOf(run)).toEqual([...[3, 6, 7, 8].map((step) => `iter_000000${step}`), "release"]);
    expect(() => new Checkpointer(run, { keep: 0 })).toThrow("keep must be a whole number from 1");
  });
});

describe("an async save", () => {
  test("holds the values at the call, though they are overwritten at once", async () => {
    const run = scratch();
    await job(2, run, async (checkpointer, group) => {
      const state = { ...stateOf(group, 5), list: [1], extraState: { seed: Uint8Array.of(1), seen: [1] } };
      await checkpointer.saveAsync(state, { iteration: 1 });
      for (const array of [state.model.w.parts[0].data, state.list, state.extraState.seed, state.extraState.seen]) {
        array.fill(0);
      }
      await checkpointer.load(state);
      expect(state).toEqual({ ...stateOf(group, 5), list: [1], extraState: { seed: Uint8Array.of(1), seen: [1] } });
    });
  });

  test("leaves the job's group free, and the tracker where it was, until it commits", async () => {
    const run = scratch();
    await job(2, run, (it, group) => it.save(stateOf(group, 1), { iteration: 1 }));
    let release;
    const gate = new Promise((resolve) => {
      release = resolve;
    });
    const storage = watched((_, file) => file.endsWith("__1_0.distcp") && gate);
    const train = async (checkpointer, group) => {
      await checkpointer.saveAsync(stateOf(group, 2), { iteration: 2 });
      for (let step = 0; step < 10; step++)
        expect(await group.allGather(await setTimeout(2, step))).toEqual([step, step]);
      expect(trackerOf(run)).toBe("1");
      if (group.rank === 0) await expectLoads(run, 1).then(release);
    };
    await job(2, run, train, { storage, keep: 1 });
    expect(stepsOf(run)).toEqual(["iter_0000002"]);
    await expectLoads(run, 2);
  });

  test("reports a failure once, on every rank: through its promise, the next call or close", async () => {
    const run = scratch();
    const storage = watched(
      (_, file) => /iter_000000[135].*__1_0/.test(file) && Promise.reject(new Error("disk full")),
    );
    await runRanks(2, async (group) => {
      const checkpointer = new Checkpointer(run, { group, storage, sync: false });
      const save = (iteration) => checkpointer.saveAsync(stateOf(group, iteration), { iteration });
      const { committed } = await save(1);
      if (group.rank === 0) await expect(committed).rejects.toThrow("saving iteration 1 failed on rank 1: disk full");
      await save(2);
      await save(3);
      await expect(save(4)).rejects.toThrow("saving iteration 3 failed");
      await save(5);
      await expect(checkpointer.close()).rejects.toThrow("saving iteration 5 failed");
      await expect(save(6)).rejects.toThrow("closed");
    });
    expect([stepsOf(run), trackerOf(run)]).toEqual([["iter_0000002"], "2"]);
  });

  test("plans again only when some rank's shapes change", async () => {
    const run = scratch();
    await runRanks(2, async (group) => {
      const own = await group.duplicate();
      const scatter = vi.spyOn(own, "scatter");
      await using checkpointer = new Checkpointer(run, { group: { duplicate: async () => own }, sync: false });
      const plans = [];
      for (const [iteration, length] of [1, 1, 9, 9].entries()) {
        const state = { ...stateOf(group, iteration), grows: group.rank === 1 ? new Uint8Array(length) : undefined };
        await checkpointer.saveAsync(state, { iteration });
        plans.push(scatter.mock.calls.length);
      }
      expect(plans).toEqual([1, 1, 2, 2]);
    });
    await expectLoads(run, 3);
  });
});
