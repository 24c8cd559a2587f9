import fs from "node:fs";
import path from "node:path";
import { along, counting, saveDcp, saveSafetensors, saveTorch, tensorOf } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

export const stepAt = (run, iteration) => path.join(run, `iter_${String(iteration).padStart(7, "0")}`);
export const loseIndex = (step) => fs.rmSync(path.join(step, ".metadata"));
export const iterations = (steps) => steps.map(({ iteration }) => iteration);

export async function makeRun(steps, tracked = steps.at(-1)) {
  const run = scratch();
  for (const step of steps) await saveDcp(stepAt(run, step), { w: counting([4, 2], step), step }, along(0, 2));
  if (tracked !== null) fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), String(tracked));
  return run;
}

/** The files that transformers' Trainer saves. */
export async function makeTrainerRun(steps) {
  const run = scratch();
  for (const step of steps) {
    const file = (name) => path.join(run, `checkpoint-${step}`, name);
    fs.mkdirSync(file(""));
    await saveSafetensors(file("model.safetensors"), { w: counting([2], step) });
    for (const name of ["optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"])
      await saveTorch(file(name), { seed: 1 });
    fs.writeFileSync(file("trainer_state.json"), JSON.stringify({ global_step: step }));
  }
  return run;
}

/** Steps 10 to 80 of a model whose rate warms up and then decays. `spike` gives one weight a jolt that passes. */
export async function makeTrainingRun(spike = undefined, more = []) {
  const run = scratch();
  const names = [...[0, 1, 2, 3].flatMap((layer) => [`layers.${layer}.bias`, `layers.${layer}.mlp`]), ...more];
  const wave = (seed) => Float32Array.from({ length: 64 }, (_, at) => Math.sin(seed * (at + 1) ** 2));
  const weights = names.map((name, index) => wave(name.endsWith("bias") ? 0 : index + 0.5));
  for (const [step, rate] of [0, 1, 3, 5, 5, 4, 2, 1].entries()) {
    const iteration = 10 * (step + 1);
    const tensors = names.map((name, index) => {
      const update = wave(iteration + index);
      weights[index] = weights[index].map((value, at) => value + 1e-3 * rate * update[at]);
      const isJolted = spike?.iteration === iteration && spike.name === name;
      return [
        name,
        tensorOf(
          weights[index].map((value) => (isJolted ? 1.5 * value : value)),
          [8, 8],
        ),
      ];
    });
    fs.mkdirSync(path.join(run, `step_${iteration}`));
    await saveSafetensors(path.join(run, `step_${iteration}/model.safetensors`), Object.fromEntries(tensors));
  }
  return run;
}
