import { expect, test } from "vitest";
import { bundleExample, committedStep, EXAMPLE, expectContinues, killAt, referenceLosses } from "../support/example.ts";
import { scratch } from "../support/scratch.ts";
import { FAMILIES, mpirun, optionsFor } from "./launch.ts";

for (const family of FAMILIES) {
  test(`the example trains and resumes under ${family} as it does in one process`, optionsFor(family), async () => {
    const reference = referenceLosses(EXAMPLE, 2, 20);
    const run = scratch();
    for (const steps of [10, 20]) {
      const args = ["--dir", run, "--steps", steps, "--save-every", 5, "--async"];
      const { status, lines, stderr } = await mpirun(family, 2, EXAMPLE, { args });
      expect([status, lines.length], stderr).toEqual([0, 10]);
      expectContinues(lines, steps - 10, reference);
    }
  });
}

/** A rank, and the call before which it dies. Renames are the steps of a commit, however many writes come first. */
const KILLS = [
  "1:writeSync:2",
  "0:writeSync:9",
  "0:renameSync:3",
  "0:renameSync:4",
  "0:renameSync:5",
  "1:openSync:6",
].map((kill) => kill.split(":"));

test.each([
  ["sync", []],
  ["async", ["--async"]],
])("with one rank killed in a %s save, it resumes on the same and another rank count", async (_, flags) => {
  const script = bundleExample();
  const reference = referenceLosses(script, 2, 60);
  const run = scratch();
  const launch = (ranks, steps, env = {}) =>
    mpirun("Open MPI", ranks, script, {
      env,
      args: ["--dir", run, "--steps", steps, "--save-every", 2, "--keep", 1, ...flags],
    });
  await launch(2, 2);
  for (const [rank, call, point] of KILLS) {
    const done = committedStep(run);
    const { status, lines, stderr } = await launch(2, 60, { ...killAt(point), KILL_ON: call, KILL_RANK: rank });
    expect(status).not.toBe(0);
    expect(stderr + status).toMatch(/signal 9|137/);
    expectContinues(lines, done, reference);
    expect(committedStep(run)).toBeGreaterThanOrEqual(done);
  }
  for (const [ranks, tolerance] of [
    [2, 0],
    [3, 1e-4],
  ]) {
    const done = committedStep(run);
    expect(done).toBeGreaterThan(2);
    const { status, lines, stderr } = await launch(ranks, done + 4);
    expect([status, lines.length], stderr).toEqual([0, 4]);
    expectContinues(lines, done, reference, tolerance);
  }
});
