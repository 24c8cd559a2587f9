import fs from "node:fs";
import path from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { RestitchError } from "../../src/errors.ts";
import { Checkpointer, convert, latest, prune } from "../../src/index.ts";
import { localStorage } from "../../src/storage/local.ts";
import { flipElement, setTimes } from "../checks/support.ts";
import { contentOf, counting, refusal, saveDcp, saveSafetensors, tensorOf } from "../support/checkpoints.ts";
import { copyOfFixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { iterations, loseIndex, makeRun, makeTrainerRun, stepAt } from "./support.ts";

describe("prune", () => {
  test("keeps the newest and the multiples, and in a dry run everything", async () => {
    const run = await makeRun([10, 20, 30, 40, 50, 60]);
    const before = contentOf(run);
    const planned = await prune(run, { keep: 2, keepEvery: 20, dryRun: true });
    expect(contentOf(run)).toEqual(before);
    expect(await prune(run, { keep: 2, keepEvery: 20 })).toEqual(planned);
    expect(iterations(planned.removed)).toEqual([10, 30]);
    expect(contentOf(run)).toEqual(
      Object.fromEntries(Object.entries(before).filter(([name]) => !/^iter_00000[13]0/.test(name))),
    );
  });

  test.each([
    ["the tracker's step is unfinished", 4, [1, 2]],
    ["the tracker is behind", 2, [1]],
    ["there is no tracker", null, [1, 2]],
    ["the tracker names a step that is not there", 9, [1, 2]],
    ["the tracker names the release", "release", []],
  ])("never removes the newest complete step, the tracker's or a later one when %s", async (_, tracked, removed) => {
    const run = await makeRun([1, 2, 3, 4], tracked);
    loseIndex(stepAt(run, 4));
    setTimes(run, 10_000);
    expect(iterations((await prune(run, { keep: 1 })).removed)).toEqual(removed);
  });

  test("leaves what is being written, linked or not recognised", async () => {
    const run = await makeRun([1, 2, 3, 4, 5, 6, 7, 9]);
    const elsewhere = await makeRun([8]);
    fs.symlinkSync(stepAt(elsewhere, 8), stepAt(run, 8));
    fs.symlinkSync(stepAt(run, 1), path.join(run, "best"));
    fs.writeFileSync(path.join(stepAt(run, 2), "eval.txt"), "0.93");
    fs.mkdirSync(path.join(stepAt(run, 3), "extra_state"));
    fs.writeFileSync(path.join(stepAt(run, 3), "extra_state/notes.md"), "");
    fs.mkdirSync(path.join(run, ".iter_0000004.restitch-0123"));
    loseIndex(stepAt(run, 5));
    loseIndex(stepAt(run, 6));
    setTimes(stepAt(run, 6), 10_000);
    fs.mkdirSync(path.join(run, "logs"));
    const outside = contentOf(elsewhere);

    expect(iterations((await prune(run, { keep: 1 })).removed)).toEqual([6, 7]);
    expect(contentOf(elsewhere)).toEqual(outside);
    expect(fs.readdirSync(run)).toEqual(expect.arrayContaining(["best", "logs"]));
  });

  test("removes nothing when the tracker is unreadable or keep is not a count", async () => {
    const run = await makeRun([1, 2, 3], "");
    for (const keep of [1, 0, undefined]) await refusal(prune(run, { keep }));
    expect(fs.readdirSync(run)).toHaveLength(4);
  });

  test.each([
    ["deepspeed/zero2_bf16_dp3", ["global_step1", "global_step7"]],
    ["megatron/torch-dp2", ["iter_0000001", "iter_0000007"]],
  ])("and latest know the steps of %s", async (name, others) => {
    const run = copyOfFixture(name);
    const { path: tracked } = await latest(run);
    for (const other of others) fs.cpSync(tracked, path.join(run, other), { recursive: true });
    expect((await latest(run)).iteration).toBe(7);
    expect(iterations((await prune(run, { keep: 1 })).removed)).toEqual([1]);
  });

  test("takes a step with an actor and a critic for complete only if both are", async () => {
    const run = scratch();
    for (const step of [1, 2, 3]) {
      for (const model of ["actor", "critic"])
        await saveDcp(path.join(run, `global_step_${step}`, model), { w: counting([2]) });
    }
    loseIndex(path.join(run, "global_step_3/critic"));
    expect((await latest(run, { verify: true })).iteration).toBe(2);
    expect(iterations((await prune(run, { keep: 1 })).removed)).toEqual([1]);
  });
});

const removedFrom = async (run, options = {}) => iterations((await prune(run, { keep: 1, ...options })).removed);

describe("prune removes only what it can prove is not needed", () => {
  test("a kept step that fails its checksums does not count", async () => {
    const run = await makeRun([1, 2, 3]);
    await flipElement(stepAt(run, 3));
    expect(await removedFrom(run, { check: false, dryRun: true })).toEqual([1, 2]);
    expect(await removedFrom(run)).toEqual([1]);
  });

  test("nor does one that has diverged", async () => {
    const run = await makeTrainerRun([1, 2, 3]);
    await saveSafetensors(`${run}/checkpoint-3/diverged`, { w: tensorOf(Float32Array.of(1, Number.NaN), [2]) });
    fs.renameSync(`${run}/checkpoint-3/diverged`, `${run}/checkpoint-3/model.safetensors`);
    expect(await removedFrom(run)).toEqual([1]);
  });

  test("links are followed from all that stays, through other links", async () => {
    const run = await makeRun([1, 2, 3, 4, 5, 6, 7]);
    const link = (from, name, to) => {
      fs.rmSync(`${stepAt(run, from)}/${name}`);
      fs.symlinkSync(`../iter_000000${to}/${name}`, `${stepAt(run, from)}/${name}`);
    };
    for (const step of [1, 2, 3, 4, 5, 7]) fs.writeFileSync(`${stepAt(run, step)}/config.json`, "{}");
    link(7, "config.json", 3);
    link(3, "config.json", 2);
    link(5, "config.json", 4);
    link(2, "__1_0.distcp", 1);
    fs.mkdirSync(`${run}/picks`);
    fs.symlinkSync(stepAt(run, 6), `${run}/picks/best`);
    expect(await removedFrom(run)).toEqual([4, 5]);
  });

  test.each(["model.safetensors", "best.safetensors", "pytorch_model.bin", "optimizer.pt", "extra_state/mine.pt"])(
    "%s in a step is the user's",
    async (name) => {
      const run = await makeRun([1, 2]);
      await convert(stepAt(run, 2), `${stepAt(run, 1)}/${name}`, { sync: false });
      expect((await prune(run, { keep: 1 })).kept[0].reason).toContain(name);
    },
  );

  test("a Trainer's steps go, but for its best one and one with an export", async () => {
    const run = await makeTrainerRun([1, 2, 3, 4]);
    fs.writeFileSync(`${run}/checkpoint-4/trainer_state.json`, '{"best_model_checkpoint": "out/checkpoint-2"}');
    for (const step of [3, 4]) await saveSafetensors(`${run}/checkpoint-${step}/ema.safetensors`, { w: counting([2]) });
    expect(await removedFrom(run)).toEqual([1]);
  });

  test("a Trainer's steps with DeepSpeed's files go", async () => {
    const run = scratch();
    for (const step of [1, 2]) fs.renameSync(copyOfFixture("deepspeed/trainer_zero3"), `${run}/checkpoint-${step}`);
    expect(await removedFrom(run)).toEqual([1]);
  });

  test("a write-protected step stays", async () => {
    const run = await makeRun([1, 2, 3]);
    fs.chmodSync(`${stepAt(run, 1)}/.metadata`, 0o444);
    expect(await removedFrom(run)).toEqual([2]);
  });

  test("two at once both succeed", async () => {
    const run = await makeRun([1, 2, 3, 4]);
    await Promise.all([removedFrom(run), removedFrom(run)]);
    expect(fs.readdirSync(run)).toEqual(["iter_0000004", "latest_checkpointed_iteration.txt"]);
  });
});

describe("the Checkpointer's keep", () => {
  const saver = (checkpointer) => (iteration) => checkpointer.save({ w: Float32Array.of(iteration) }, { iteration });
  const stepsIn = (run) =>
    fs.readdirSync(run).flatMap((name) => (name.startsWith("iter_") ? Number(name.slice(5)) : []));

  test("spares what prune spares, and notices that a step of its own was damaged", async () => {
    const run = scratch();
    await using checkpointer = new Checkpointer(run, { keep: 2, sync: false });
    const save = saver(checkpointer);
    await save(1);
    fs.symlinkSync("iter_0000001", `${run}/best`);
    await save(2);
    fs.writeFileSync(`${stepAt(run, 2)}/eval.csv`, "");
    for (const step of [3, 4, 5]) await save(step);
    loseIndex(stepAt(run, 5));
    await save(6);
    expect(stepsIn(run)).toEqual([1, 2, 4, 5, 6]);
  });

  test("warns of a step that cannot be removed, and goes on", async () => {
    const run = scratch();
    const warn = vi.spyOn(process, "emitWarning").mockImplementation(() => {});
    onTestFinished(() => warn.mockRestore());
    const rename = (from, to) =>
      from.endsWith("iter_0000001") ? Promise.reject(new RestitchError("io", "busy")) : localStorage.rename(from, to);
    await using checkpointer = new Checkpointer(run, { keep: 1, sync: false, storage: { ...localStorage, rename } });
    for (const step of [1, 2, 3]) await saver(checkpointer)(step);
    expect(stepsIn(run)).toEqual([1, 3]);
    expect(warn.mock.calls[0][0]).toContain("busy");
  });
});
