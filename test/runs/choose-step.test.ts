import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { Checkpointer, convert, diff, latest, open, prune, runRanks, verify } from "../../src/index.ts";
import { tensorData } from "../../src/tensor/data.ts";
import { flipElement, inScratch, saveAdam } from "../checks/support.ts";
import { counting, refusal, saveDcp, saveSafetensors, saveTorch } from "../support/checkpoints.ts";
import { attempt } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { loseIndex, makeRun, makeTrainerRun, stepAt } from "./support.ts";

describe("latest", () => {
  test("gives the older step when the newer is cut short, and says why", async () => {
    const run = await makeRun([9, 10]);
    fs.truncateSync(path.join(stepAt(run, 10), "__1_0.distcp"), 100);
    expect(attempt("latest", run)).toMatchObject({
      status: 0,
      stdout: `${stepAt(run, 9)}\n`,
      stderr: expect.stringMatching(/iteration 10.*__1_0.distcp.*truncated/),
    });
    loseIndex(stepAt(run, 9));
    expect(attempt("latest", run)).toMatchObject({ status: 2, stdout: "" });
    expect(JSON.parse(attempt("latest", run, "--json").stdout)).toMatchObject({
      error: { code: "damaged", file: run },
      skipped: [{ iteration: 10 }, { iteration: 9 }],
    });
  });

  test("looks past the tracker and past mixed steps, and reads data only with verify", async () => {
    const run = await makeRun([1, 2], 1);
    await saveAdam(
      stepAt(run, 3),
      Array.from({ length: 12 }, (_, index) => 2 + (index % 2)),
    );
    await flipElement(stepAt(run, 2));
    expect(await latest(run)).toMatchObject({
      iteration: 2,
      skipped: [{ reason: expect.stringContaining("mixed steps") }],
    });
    expect(await latest(run, { verify: true })).toMatchObject({
      iteration: 1,
      skipped: [{ iteration: 3 }, { iteration: 2 }],
    });
    await refusal(latest(stepAt(run, 1)));
  });
});

describe("without a tracker", () => {
  test.each(["iter_", "global_step_", "global_step", "checkpoint-", "step-", "step_"])(
    "every command takes the newest complete of the steps named %sN",
    async (prefix) => {
      const run = scratch();
      const at = (step) => path.join(run, prefix + step);
      for (const step of [9, 10, 11]) await saveDcp(at(step), { w: counting([2], step) });
      loseIndex(at(11));
      const output = inScratch("out.safetensors");
      await convert(run, output, { sync: false });
      const state = { w: new Float32Array(2) };
      await using checkpointer = new Checkpointer(run);
      await checkpointer.load(state);

      expect([...state.w]).toEqual([10, 11]);
      expect((await latest(run)).path).toBe(at(10));
      expect((await open(run)).iteration).toBe(10);
      expect(await verify(run)).toMatchObject({
        ok: true,
        path: at(10),
        warnings: [expect.stringMatching(/11 is not complete/)],
      });
      expect([(await diff(output, at(10))).equal, (await diff(run, at(10))).equal]).toEqual([true, true]);
      expect((await diff(run, at(9), { iteration: 9 })).equal).toBe(true);
    },
  );

  test("so do ranks that read for each other", async () => {
    const run = await makeRun([9, 10, 11], null);
    loseIndex(stepAt(run, 11));
    const loaded = await runRanks(2, async (group) => {
      const state = { w: tensorData("float32", [4, 2], new ArrayBuffer(32)) };
      await using checkpointer = new Checkpointer(run, { group });
      return checkpointer.load(state, { readers: "any", strict: false });
    });
    expect(loaded.map(({ iteration }) => iteration)).toEqual([10, 10]);
  });

  test("a run with no complete step is damaged", async () => {
    const run = await makeTrainerRun([1, 2]);
    for (const step of [1, 2]) fs.truncateSync(`${run}/checkpoint-${step}/model.safetensors`, 20);
    expect((await verify(run)).ok).toBe(false);
    expect((await refusal(open(run))).code).toBe("damaged");
  });

  test("a Trainer's final model comes before its steps", async () => {
    const run = await makeTrainerRun([1, 2]);
    await saveSafetensors(`${run}/model.safetensors`, { w: counting([2], 7) });
    expect([(await verify(run)).path, (await open(run, { iteration: 1 })).iteration]).toEqual([run, 1]);
  });

  test("steps named in two ways are refused, until a tracker says which are the run's", async () => {
    const run = await makeRun([1, 2], null);
    await saveDcp(`${run}/step_3`, { w: counting([2]) });
    for (const call of [latest, open, (it) => prune(it, { keep: 1 })])
      expect((await refusal(call(run))).reason).toContain("iter_0000002 and step_3");
    fs.writeFileSync(`${run}/latest_checkpointed_iteration.txt`, "2");
    expect((await latest(run)).iteration).toBe(2);
  });
});

describe("a step is unfinished while it lacks what an earlier one has", () => {
  test("a Trainer's state", async () => {
    const run = await makeTrainerRun([1, 2]);
    fs.rmSync(`${run}/checkpoint-2/trainer_state.json`);
    expect(await latest(run)).toMatchObject({
      iteration: 1,
      skipped: [{ reason: expect.stringContaining("lacks trainer_state.json") }],
    });
  });

  test("verl's critic, also after two failed saves", async () => {
    const run = scratch();
    for (const part of ["1/actor", "1/critic", "2/actor", "3/actor"])
      await saveDcp(`${run}/global_step_${part}`, { w: counting([2]) });
    fs.writeFileSync(`${run}/latest_checkpointed_iteration.txt`, "1");
    expect((await latest(run)).iteration).toBe(1);
    for (const result of [await verify(run, { iteration: 2 }), await verify(`${run}/global_step_3`)])
      expect(result).toMatchObject({ ok: false, findings: [{ reason: "it lacks critic, which global_step_1 has" }] });
    expect([(await verify(run)).ok, (await verify(`${run}/global_step_2/actor`)).ok]).toEqual([true, true]);
  });

  test("but not an export", async () => {
    const run = await makeRun([1, 2]);
    await saveTorch(`${stepAt(run, 1)}/optimizer.pt`, { seed: 1 });
    expect((await latest(run)).iteration).toBe(2);
  });
});
