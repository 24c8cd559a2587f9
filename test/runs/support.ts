import fs from "node:fs";
import path from "node:path";
import { along, counting, saveDcp, saveSafetensors, saveTorch } from "../support/checkpoints.ts";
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
