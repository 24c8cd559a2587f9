// Real Megatron-Core resumes from what a running job saved, exactly as it does from its own files.
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { expectTensorsAmong, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { fixtureJob } from "../training/megatron-support.ts";
import { pythonModule } from "./support/python.ts";

const megatron = pythonModule("megatron_judge.py");
afterAll(megatron.close);

test.each([
  ["torch-dp2", 3, "torch-dp2"],
  ["torch-moe-ep2", 4, "torch-moe-ep2"],
  ["layerwise-dp3-same-state", 2, "layerwise-dp2"],
])("%s, loaded and saved on %i ranks, trains on as %s does", async (name, dp, twin) => {
  const run = scratch();
  await fixtureJob(name, { run, dp }, async ({ state, checkpointer, source }) => {
    Object.assign(state, { args: {}, opt_param_scheduler: {}, rng_state: [] });
    await checkpointer.load(state, { from: source });
    await checkpointer.saveAsync(state, { iteration: 2 });
  });
  const { folder, source, tensors } = fixture(`megatron/${twin}`);
  const { flags, layout } = readJson(path.join(folder, "megatron.json"));
  const resume = (checkpoint) => megatron.call("resume", { checkpoint, flags, layout }, { ranks: layout.dp });
  const ours = await resume(run);
  expectTensorsAmong(ours.tensors, tensors);
  expect(ours).toMatchObject({ iteration: 2, samples: 24, losses: (await resume(source)).losses });
});
