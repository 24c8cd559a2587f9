// prune removes only files that it recognises, so it must recognise all that the frameworks write.
import fs from "node:fs";
import { expect, test } from "vitest";
import { latest, prune } from "../../src/index.ts";
import { fixture, fixtureNames } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const folders = ["megatron", "deepspeed", "per-rank", "run-dir", "paddle", "dcp/fsdp2"]
  .flatMap((prefix) => fixtureNames(prefix))
  // One is damaged, NeMo has no numbered steps, and a Universal Checkpoint is a conversion that a user made.
  .filter((name) => !/shifted|nemo|universal/.test(name))
  .filter((name) => fs.statSync(fixture(name).source).isDirectory());

test.each(folders)("an old step like %s goes", async (name) => {
  const { source } = fixture(name);
  const { path: step = source } = await latest(source).catch(() => ({}));
  const run = scratch();
  for (const iteration of [1, 2]) fs.cpSync(step, `${run}/step_${iteration}`, { recursive: true });
  const { kept } = await prune(run, { keep: 1, check: false });
  expect(kept.map(({ reason }) => reason)).toEqual(["it is among the newest complete steps"]);
});
