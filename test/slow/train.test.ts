import fs from "node:fs";
import { beforeAll, expect, test } from "vitest";
import {
  bundleExample,
  committedStep,
  EXAMPLE,
  expectContinues,
  killAt,
  referenceLosses,
  train,
} from "../support/example.ts";
import { scratch } from "../support/scratch.ts";

let script;
beforeAll(() => {
  script = bundleExample();
});

test("the example's loss falls, and is the same on 1 to 8 ranks", () => {
  const reference = referenceLosses(EXAMPLE, 1, 120);
  expect(reference.at(-1)).toBeLessThan(reference[0] / 10);
  const run = scratch();
  for (let ranks = 1; ranks <= 8; ranks++) {
    const { lines } = train(script, ["--dir", run, "--steps", 15 * ranks, "--save-every", 5, "--ranks", ranks]);
    expect(lines).toHaveLength(15);
    expectContinues(lines, 15 * (ranks - 1), reference, 1e-4);
  }
});

test.each([
  ["sync", []],
  ["async", ["--async"]],
])("killed before each change that a %s save makes, it resumes with identical losses", (_, flags) => {
  const steps = 120;
  const reference = referenceLosses(script, 2, steps);
  const run = scratch();
  const args = (ranks, last) => [
    "--dir",
    run,
    "--steps",
    last,
    "--save-every",
    2,
    "--keep",
    1,
    "--ranks",
    ranks,
    ...flags,
  ];
  // Each run is killed one point later than the last, until one has made two whole saves.
  let point = 0;
  for (let progress = 0; progress < 4; ) {
    const done = committedStep(run);
    const { signal, lines, stderr } = train(script, args(2, steps), killAt(++point));
    expect(signal, stderr).toBe("SIGKILL");
    expectContinues(lines, done, reference);
    progress = committedStep(run) - done;
    expect(progress).toBeGreaterThanOrEqual(0);
  }
  expect(point).toBeGreaterThan(20);

  const done = committedStep(run);
  const { status, lines } = train(script, args(3, done + 6));
  expect([status, lines.length]).toEqual([0, 6]);
  expectContinues(lines, done, reference, 1e-4);
  expect(fs.readdirSync(run)).toHaveLength(2);
});
