import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { diff, latest, prune, repair } from "../../src/index.ts";
import { along, contentOf, counting, refusal, saveDcp } from "../support/checkpoints.ts";
import { attempt } from "../support/cli.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { flipElement, inScratch, saveAdam, setTimes } from "./support.ts";

const stepAt = (run, iteration) => path.join(run, `iter_${String(iteration).padStart(7, "0")}`);
const loseIndex = (step) => fs.rmSync(path.join(step, ".metadata"));
const iterations = (steps) => steps.map(({ iteration }) => iteration);

async function makeRun(steps, tracked = steps.at(-1)) {
  const run = scratch();
  for (const step of steps) await saveDcp(stepAt(run, step), { w: counting([4, 2], step), step }, along(0, 2));
  if (tracked !== null) fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), String(tracked));
  return run;
}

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
  ])("never removes the newest whole step, the tracker's or a later one when %s", async (_, tracked, removed) => {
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

  test("takes a step with an actor and a critic for whole only if both are", async () => {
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

describe("repair", () => {
  test("restores a step that torch saved, and changes neither source", async () => {
    const run = copyOfFixture("run-dir/two-iterations");
    const [older, newer] = fs.readdirSync(run);
    loseIndex(path.join(run, newer));
    const [before, output] = [contentOf(run), inScratch("out")];
    await repair(path.join(run, newer), output, { indexFrom: path.join(run, older), sync: false });
    expect(await diff(output, fixture("run-dir/two-iterations").source)).toMatchObject({ equal: true });
    expect(fs.readdirSync(path.join(output, "extra_state"))).toHaveLength(2);
    expect(contentOf(run)).toEqual(before);
    expect((await refusal(repair(path.join(run, newer), output, { indexFrom: path.join(run, older) }))).code).toBe(
      "exists",
    );
  });

  const save = (state, ranks = 2) => saveDcp(inScratch("step"), state, along(0, ranks));

  test("follows objects whose length changed", async () => {
    const state = (length) => ({
      log: "x".repeat(length),
      w: counting([4, 2], length),
      tail: "PK\x05\x06".repeat(length),
    });
    const [sibling, broken, original, output] = [
      await save(state(1)),
      await save(state(70_000)),
      await save(state(70_000)),
      inScratch("out"),
    ];
    loseIndex(broken);
    await repair(broken, output, { indexFrom: sibling, sync: false });
    expect(await diff(output, original)).toMatchObject({ equal: true, compared: 3 });
  });

  test.each([
    ["another shape of the same size", () => save({ w: counting([2, 4]), step: 1 }), /index says/],
    ["more ranks", () => save({ w: counting([4, 2]), step: 1 }, 4), /no item in it|bytes/],
    ["a further item", () => save({ w: counting([4, 2]), step: 1, more: 2 }), /the sibling's items need/],
    ["a tensor for an object", () => save({ w: counting([4, 2]), step: counting([]) }), /"step"/],
    [
      "a flipped bit",
      async () => path.dirname((await flipElement(await save({ w: counting([4, 2]), step: 1 }))).file),
      /checksum/,
    ],
  ])("refuses data with %s, and writes nothing", async (_, make, message) => {
    const [sibling, broken, output] = [await save({ w: counting([4, 2]), step: 0 }), await make(), inScratch("out")];
    loseIndex(broken);
    expect((await refusal(repair(broken, output, { indexFrom: sibling }))).message).toMatch(message);
    expect(fs.readdirSync(path.dirname(output))).toEqual([]);
  });
});

test("verify and diff exit with 1 for what they find, and 2 when they cannot look", async () => {
  const run = await makeRun([1, 2]);
  const [older, newer] = [stepAt(run, 1), stepAt(run, 2)];
  expect(attempt("verify", run)).toMatchObject({ status: 0, stdout: expect.stringContaining("OK") });
  expect(attempt("diff", older, newer)).toMatchObject({
    status: 1,
    stdout: expect.stringContaining("max abs 1 at [0, 0]"),
  });
  expect(attempt("diff", older, newer, "w", "--atol", "1").status).toBe(0);
  await flipElement(newer);
  expect(attempt("verify", run)).toMatchObject({
    status: 1,
    stdout: expect.stringMatching(/__1_0.distcp.*\n {2}w \[2:4, 0:2\]/),
  });
  expect(attempt("verify", path.join(run, "nowhere")).status).toBe(2);
});
