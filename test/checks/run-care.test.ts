import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { diff, repair } from "../../src/index.ts";
import { loseIndex, makeRun, stepAt } from "../runs/support.ts";
import { along, contentOf, counting, refusal, saveDcp } from "../support/checkpoints.ts";
import { attempt } from "../support/cli.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { flipElement, inScratch } from "./support.ts";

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
