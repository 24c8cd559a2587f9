// Resumes a distributed optimizer if it can, prints how many of its elements are wrong, and saves it.
import { Checkpointer, DistributedOptimizerState, initProcessGroup } from "../../../src/index.ts";

await using group = await initProcessGroup();
const parameters = [300_000, 7, 2_000_001].map((length, at) => ({
  name: `w${at}`,
  shape: [length],
  dtype: "bfloat16",
}));
const optimizer = new DistributedOptimizerState(parameters, { group, bucketSize: 1_000_000 });
const state = { model: {}, optimizer };

await using checkpointer = new Checkpointer(process.argv[2], { group, format: "megatron-torch", sync: false });
const iteration = (await checkpointer.canResume()) ? (await checkpointer.load(state)).iteration : 0;
let wrong = 0;
for (const { start, length, state } of optimizer.owned) {
  for (let at = 0; at < length; at++) {
    if (state.exp_avg[at] !== iteration * (start + at)) wrong++;
    state.exp_avg[at] = (iteration + 1) * (start + at);
  }
}
await checkpointer.saveAsync(state, { iteration: iteration + 1 });
const all = await group.gather(wrong);
if (all) console.log(JSON.stringify({ iteration, wrong: all }));
