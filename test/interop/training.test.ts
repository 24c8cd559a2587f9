import { afterAll, expect, test } from "vitest";
import { sample } from "../../examples/network.ts";
import { Checkpointer } from "../../src/index.ts";
import { EXAMPLE, referenceLosses, train } from "../support/example.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { pythonModule } from "./support/python.ts";

const BATCH = 60;

const python = pythonModule("training.py");
afterAll(python.close);

test("FSDP2 on 2 ranks goes on from the example's async save on 5, with the same losses", async () => {
  const run = scratch();
  train(EXAMPLE, ["--dir", run, "--steps", 10, "--save-every", 5, "--ranks", 5, "--async"]);
  const batches = [10, 11, 12, 13].map((done) => Array.from({ length: BATCH }, (_, at) => sample(done * BATCH + at)));
  const { losses, extraState } = await python.call("resume_example", { run, batches }, { ranks: 2 });
  const reference = referenceLosses(EXAMPLE, 1, 14).slice(10);
  expect(losses).toEqual(reference.map((loss) => expect.closeTo(loss, 5)));
  expect(extraState).toEqual({ samplesSeen: 120 });
});

test("JavaScript values arrive with the types that Python code expects", async () => {
  const run = scratch();
  const group = { lr: 1, betas: [0, 1], weight_decay: 0, params: ["w"], fused: undefined };
  const extraState = {
    epoch: 3,
    base_lrs: [1],
    huge: 1e300,
    milestones: new Map([[30, 1]]),
    rng: Uint8Array.of(1, 2),
    raw: Buffer.from("a"),
  };
  await using checkpointer = new Checkpointer(run);
  await checkpointer.save({ optimizer: { param_groups: [group] }, extraState }, { iteration: 1 });
  const names = Object.keys(group).map((key) => `optimizer.param_groups.0.${key}`);
  expect(Object.values(await python.call("reprs", { run, names }))).toEqual([
    ...["1.0", "(0.0, 1.0)", "0.0", "['w']", "None"],
    ...["3", "[1.0]", "1e+300", "{30: 1}", "tensor([1, 2], dtype=torch.uint8)", "b'a'"],
  ]);
});

test("a Python trainer's extra state, loaded and saved again, still restores its generators", async () => {
  const [from, run] = [fixture("run-dir/two-iterations").source, scratch()];
  const state = { step: 0, extraState: {} };
  await using checkpointer = new Checkpointer(run);
  await checkpointer.load(state, { from, strict: false });
  await checkpointer.save(state, { iteration: 11 });
  expect(await python.call("next_draws", { run })).toEqual(await python.call("next_draws", { run: from }));
});
