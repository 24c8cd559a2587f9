import assert from "node:assert/strict";
import fs from "node:fs";
import { type Holding, type Holdings, packHoldings } from "../../src/training/holdings.ts";
import { rankPlan } from "../../src/training/reshard/moves.ts";
import { planMoves } from "../../src/training/reshard/plan.ts";
import { chooseWriters } from "../../src/training/save/writers.ts";
import { mpirun } from "../../test/mpi/launch.ts";
import { python } from "../harness/contenders.ts";
import type { Contender, Input, Job, Paths, Sample } from "../harness/job.ts";
import { holdsWorkload, W1 } from "../harness/workloads.ts";

const RANKS = 2;
const RANK_SCRIPT = new URL("../harness/training-rank.ts", import.meta.url);
const peers = python("torch_training.py");
const torch = (call: string, keywords = {}) => peers.peer("torch", call, keywords, { ranks: RANKS });

/** An MPI job that times one action from inside, as the torch peers do. */
function ranks(action: string, name = "restitch"): Contender {
  const run = async ({ folder, output }: Paths) => {
    const args = [action, folder, output];
    const { status, stdout, stderr, lines } = await mpirun("Open MPI", RANKS, RANK_SCRIPT, { args, limit: 600_000 });
    assert.equal(status, 0, stderr);
    return { seconds: lines[0].seconds, stdout };
  };
  return { name, run };
}

const savedWorkload = (paths: Paths) => holdsWorkload("dcp")({ ...paths, output: `${paths.output}/iter_0000001` });

const NOTHING: Input = { name: "nothing", make: (folder) => fs.promises.mkdir(`${folder}/checkpoint`) };

/** Each rank's rows of some tensors, with the cuts moved down by `shift` rows. */
function rows(count: number, tensors: number, shift = 0): Holdings[] {
  const shape = [4 * count, 1024];
  const cut = (rank: number) => (rank === 0 ? 0 : Math.min(shape[0], 4 * rank + shift));
  return Array.from({ length: count }, (_, rank) => {
    const boxes = [{ offset: [cut(rank), 0], size: [cut(rank + 1) - cut(rank), shape[1]] }];
    return packHoldings(
      Array.from({ length: tensors }, (_, at): Holding => ({ name: `w${at}`, dtype: "float32", shape, boxes })),
    );
  });
}

/** The best of a few tries at what rank 0 does for the whole job. `plan` returns how many boxes it placed. */
function planner(name: string, tries: number, prepare: () => () => number): Contender {
  const run = async (): Promise<Sample> => {
    const plan = prepare();
    const samples = Array.from({ length: tries }, () => {
      const start = performance.now();
      return { stdout: String(plan()), seconds: (performance.now() - start) / 1000 };
    });
    return samples.reduce((best, sample) => (sample.seconds < best.seconds ? sample : best));
  };
  return { name, run };
}

const reshardPlan = (count: number, tensors: number) => () => {
  const targets = rows(count, tensors, 2);
  const sides = rows(count, tensors).map((sources, rank) => ({ sources, targets: targets[rank] }));
  return () => {
    const { common, shares } = planMoves(sides, { memory: 2 ** 26, cast: false });
    return shares.reduce((sum, share) => sum + rankPlan(common, share).sends.length, 0);
  };
};

const savePlan = (count: number, tensors: number) => () => {
  const contents = rows(count, tensors).map((holdings) => ({ tensors: holdings, values: [], hasExtraState: false }));
  return () => chooseWriters(contents).shares.reduce((sum, { boxes }) => sum + boxes.length / 2, 0);
};

const placed = (count: number) => async (_: Paths, sample: Sample) => assert.equal(Number(sample.stdout), count);

export default [
  {
    name: "W1 loaded on 2 ranks",
    input: W1,
    ours: ranks("load"),
    against: [{ peer: torch("load"), speedup: 3 }],
    check: async (_, { stdout }) => assert.match(stdout, /"wrong":\[\]/),
  },
  {
    name: "W1 saved by 2 ranks",
    input: W1,
    ours: ranks("save"),
    against: [{ peer: torch("save", { sync: false }), speedup: 3 }],
    check: savedWorkload,
  },
  {
    name: "W1 saved by 2 ranks, synced",
    input: W1,
    ours: ranks("synced save"),
    against: [{ peer: torch("save", { sync: true }), atMost: 1 }],
    maxRuns: 3,
    check: savedWorkload,
  },
  {
    name: "Blocking time of a repeated async save of W1",
    input: W1,
    ours: ranks("async save"),
    against: [{ peer: ranks("copy", "a bare copy"), atMost: 1.3 }],
    maxRuns: 3,
    check: savedWorkload,
  },
  {
    name: "Planning 4,096 shards against 4,096",
    input: NOTHING,
    ours: planner("restitch", 10, reshardPlan(4096, 1)),
    against: [{ peer: planner("512 against 512", 10, reshardPlan(512, 1)), atMost: 15 }],
    check: placed(4095),
  },
  {
    name: "Planning a save of 100 tensors on 8,192 ranks",
    input: NOTHING,
    ours: planner("restitch", 1, savePlan(8192, 100)),
    against: [],
    maxRuns: 2,
    check: placed(819_200),
  },
  {
    name: "Planning a reshard of 100 tensors on 8,192 ranks",
    input: NOTHING,
    ours: planner("restitch", 1, reshardPlan(8192, 100)),
    against: [],
    maxRuns: 1,
    check: placed(819_100),
  },
] satisfies Job[];
