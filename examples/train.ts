// Data-parallel training that can be killed at any moment, and resumed on any number of ranks.
//
//   node --import tsx examples/train.ts --dir runs/demo --steps 120 --save-every 10 --ranks 4 --async
//   mpirun -n 3 node --import tsx examples/train.ts --dir runs/demo --steps 200 --save-every 10
import { setImmediate } from "node:timers/promises";
import { parseArgs } from "node:util";
import { Checkpointer, initProcessGroup, meshBox, type ProcessGroup, runRanks, shard } from "../src/index.ts";
import { backpropagate, forEachParameter, initialWeights, SHAPES } from "./network.ts";
import { ShardedAdam } from "./sharded-adam.ts";

const USAGE = "Usage: train.ts --dir RUN --steps S --save-every K [--ranks N] [--async] [--keep N]";
/** The same for every number of ranks, so that they all follow one curve. */
const GLOBAL_BATCH = 60;

interface Settings {
  dir: string;
  steps: number;
  saveEvery: number;
  async: boolean;
  ranks?: number;
  keep?: number;
}

async function train(group: ProcessGroup, settings: Settings): Promise<void> {
  const weights = initialWeights();
  const optimizer = new ShardedAdam(group);
  const state = {
    // Every rank holds all the weights. Each is written once.
    model: forEachParameter((name) => shard(weights[name], { shape: SHAPES[name] })),
    optimizer,
    extraState: { samplesSeen: 0 },
  };

  await using checkpointer = new Checkpointer(settings.dir, { group, keep: settings.keep });
  let done = 0;
  if (await checkpointer.canResume()) {
    const { iteration, warnings } = await checkpointer.load(state);
    done = iteration;
    if (group.rank === 0) for (const line of [`resumed after step ${done}`, ...warnings]) console.error(line);
  }

  const own = meshBox([GLOBAL_BATCH], { mesh: [group.size], placements: [{ shard: 0 }], rank: group.rank });
  for (let step = done + 1; step <= settings.steps; step++) {
    const sums = await group.allGather(backpropagate(weights, (step - 1) * GLOBAL_BATCH + own.offset[0], own.size[0]));
    const mean = (pick: (sum: (typeof sums)[number]) => number): number =>
      sums.reduce((total, sum) => total + pick(sum), 0) / GLOBAL_BATCH;
    const gradients = forEachParameter((name) =>
      Float64Array.from(weights[name], (_, index) => mean((sum) => sum.gradients[name][index])),
    );
    await optimizer.step(weights, gradients);
    state.extraState.samplesSeen += own.size[0];
    if (group.rank === 0) console.log(JSON.stringify({ step, loss: mean((sum) => sum.loss) }));

    if (step % settings.saveEvery === 0) {
      if (settings.async) await checkpointer.saveAsync(state, { iteration: step });
      else await checkpointer.save(state, { iteration: step });
    }
    // A background save is directed from this thread's event loop, so let that turn.
    await setImmediate();
  }
}

function readSettings(): Settings {
  const text = { type: "string" } as const;
  const { values } = parseArgs({
    options: { dir: text, steps: text, "save-every": text, ranks: text, keep: text, async: { type: "boolean" } },
  });
  const count = (flag: "steps" | "save-every" | "ranks" | "keep", least = 1): number => {
    if (/^\d+$/.test(values[flag] ?? "") && Number(values[flag]) >= least) return Number(values[flag]);
    throw new Error(`--${flag} needs a whole number from ${least}\n${USAGE}`);
  };
  if (!values.dir) throw new Error(USAGE);
  return {
    dir: values.dir,
    steps: count("steps", 0),
    saveEvery: count("save-every"),
    async: values.async ?? false,
    ranks: values.ranks === undefined ? undefined : count("ranks"),
    keep: values.keep === undefined ? undefined : count("keep"),
  };
}

try {
  const settings = readSettings();
  if (settings.ranks !== undefined) {
    await runRanks(settings.ranks, (group) => train(group, settings));
  } else {
    await using group = await initProcessGroup();
    await train(group, settings);
  }
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 2;
}
