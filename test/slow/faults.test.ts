// A failure, a kill and a power cut at every change that each writing command makes to the disk.
import fs from "node:fs";
import path from "node:path";
import { afterAll, beforeEach, expect, test, vi } from "vitest";
import { execute } from "../../src/engine/execute.ts";
import { copiedFile, planFiles } from "../../src/engine/plan.ts";
import { convert, importCheckpoint, latest, open, prune, repair } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { locate } from "../../src/storage/locate.ts";
import { Staging } from "../../src/storage/staging/staging.ts";
import { flipElement } from "../checks/support.ts";
import { makeTrainerRun } from "../runs/support.ts";
import { along, counting, saveDcp } from "../support/checkpoints.ts";
import { type Scenario, tryEveryFault } from "../support/faults.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { job, counting as sharded } from "../training/support.ts";

// No rank here is alive to finish a torn claim, so there is nothing to wait for.
vi.mock("node:timers/promises", async (original) => ({ ...(await original()), setTimeout: async () => {} }));

// A real mount point needs root, and could not be put back as it was for each fault.
vi.mock("../../src/storage/access.ts", async (original) => ({
  ...(await original()),
  isFixed: ({ name }) => name === "mounted",
}));

const TRACKER = "run/latest_checkpointed_iteration.txt";
const BRIDGE_TRACKER = "run/latest_train_state.pt";
const step = (iteration) => `run/iter_${String(iteration).padStart(7, "0")}`;

/** The two have files of the same names and sizes, so that only their content tells them apart. */
let [source, older, lost] = ["", "", ""];
beforeEach(async () => {
  const save = (first) => saveDcp(scratch(), { model: { w: counting([4, 4], first) } }, along(0, 2));
  [source, older, lost] = [await save(0), await save(100), await save(200)];
  fs.rmSync(path.join(lost, ".metadata"));
});

const FOLDER = { to: "dcp", ranks: 2 };
const RUN = { ...FOLDER, release: true };

/** With `overwrite`, there is an older output. */
function conversion(
  name,
  options,
  { worldSize = 0, ...rest }: Partial<Scenario> & { worldSize?: number } = {},
): Scenario {
  return {
    prepare: (root) => options.overwrite && convert(older, path.join(root, name), options),
    async job(root) {
      const run = (distributed) => convert(source, path.join(root, name), { ...options, distributed });
      if (worldSize === 0) return run(false);
      for (let rank = 0; rank < worldSize; rank++)
        if ((await run({ rank, worldSize })).pendingRanks.length === 0) return;
      // A rank may have asked for the others again.
      return run({ rank: 0, worldSize });
    },
    targets: options.release ? ["run/release", TRACKER] : [name],
    ...rest,
  };
}

function importing(options): Scenario {
  const run = (from, root) =>
    importCheckpoint(from, {
      ...RUN,
      ...options,
      output: path.join(root, "run"),
      afterImport: ({ addFile }) => addFile("notes/origin.txt", from),
    });
  return {
    prepare: (root) => options.overwrite && run(older, root),
    job: (root) => run(source, root),
    targets: ["run/release", TRACKER],
  };
}

/** Commits step 2 to a run of Megatron-Bridge, whose own tracker is then `bytes`, or gone. */
const besideBridge = (bytes?: Buffer): Scenario => ({
  prepare(root) {
    fs.cpSync(older, path.join(root, step(1)), { recursive: true });
    for (const name of [TRACKER, BRIDGE_TRACKER]) fs.writeFileSync(path.join(root, name), "1");
  },
  async job(root) {
    const target = await locate(path.join(root, step(2)));
    const staging = await Staging.begin(target, { kind: "step", key: "key", sync: true });
    const files = fs.readdirSync(source).sort().reverse();
    const plan = planFiles(
      files.map((name) => copiedFile(name, memoryBytes(fs.readFileSync(path.join(source, name))))),
    );
    const second = { name: path.basename(BRIDGE_TRACKER), bytes };
    try {
      await execute(plan, (file) => staging.create(file), {});
      await staging.commit(plan, { name: path.basename(TRACKER), text: "2", second }, { replace: true });
    } catch (error) {
      await staging.discard();
      throw error;
    }
  },
  targets: [step(2), TRACKER, BRIDGE_TRACKER],
  async check(root) {
    const [first, second = first] = [TRACKER, BRIDGE_TRACKER]
      .map((name) => path.join(root, name))
      .filter(fs.existsSync)
      .map((file) => Number(fs.readFileSync(file, "utf8")));
    expect(second, "steps before the tracker's may be pruned").toBeGreaterThanOrEqual(first);
    await open(path.join(root, step(second)));
  },
});

const emptyFolder = { prepare: (root) => fs.mkdirSync(path.join(root, "out")) };

const stateOf = (group, first) => ({ model: { w: sharded([4, 4], "rows", group, first) }, extraState: { first } });

const save = (root, iteration, { method = "save", first = iteration, keep = undefined } = {}) =>
  job(2, path.join(root, "run"), (checkpointer, group) => checkpointer[method](stateOf(group, first), { iteration }), {
    sync: true,
    keep,
    overwrite: true,
  });

async function saveSteps(root, ...iterations) {
  for (const iteration of iterations) await save(root, iteration);
}

/** A restarted job loads one of these states, the same on both ranks. */
const resumes =
  (...firsts) =>
  async (root) => {
    const loaded = await job(2, path.join(root, "run"), async (checkpointer, group) => {
      if (!(await checkpointer.canResume())) return undefined;
      const state = stateOf(group, undefined);
      await checkpointer.load(state);
      expect(state.model).toEqual(stateOf(group, state.extraState.first).model);
      return state.extraState.first;
    });
    expect(firsts.map((first) => [first, first])).toContainEqual(loaded);
  };

const sameStepAgain: Scenario = {
  prepare: (root) => saveSteps(root, 1),
  job: (root) => save(root, 1, { first: 50 }),
  targets: [step(1), TRACKER],
  check: resumes(1, 50),
};

const SCENARIOS: Record<string, Scenario> = {
  "convert: a new file": conversion("out.safetensors", {}),
  "convert: over a file": conversion("out.pt", { overwrite: true }),
  "convert: a new folder, in new folders": conversion("a/b/out", FOLDER),
  "convert: over a folder": conversion("out", { ...FOLDER, overwrite: true }),
  "convert: over a folder, with no swap": conversion("out", { ...FOLDER, overwrite: true }, { swaps: false }),
  "convert: over a mount point": conversion("mounted", { ...FOLDER, overwrite: true }, { inPlace: true }),
  "convert: a model over a mount point, with a README to keep": {
    async prepare(root) {
      await convert(older, path.join(root, "mounted"), FOLDER);
      fs.writeFileSync(path.join(root, "mounted/README.md"), "notes");
    },
    job: (root) => convert(source, path.join(root, "mounted"), { to: "hf", overwrite: true }),
    targets: ["mounted"],
    inPlace: true,
  },
  "convert: into an empty folder": conversion("out", FOLDER, emptyFolder),
  "convert: a Hugging Face model into an empty folder": {
    ...emptyFolder,
    job: (root) => convert(fixture("hf/llama-gqa").source, path.join(root, "out"), { to: "hf" }),
    targets: ["out"],
  },
  "convert: a new run folder": conversion("run", RUN),
  "convert: over a step": conversion("run", { ...RUN, overwrite: true }),
  "convert: beside a step, whose tracker stays": conversion(
    "run",
    { ...RUN, overwrite: true },
    { prepare: (root) => saveSteps(root, 1), targets: ["run/release"] },
  ),
  "convert: a step that moves Bridge's tracker": besideBridge(Buffer.from("2")),
  "convert: a step that removes Bridge's tracker": besideBridge(),
  "resume: a new folder": conversion("out", { ...FOLDER, resume: true }),
  "resume: over a folder": conversion("out", { ...FOLDER, resume: true, overwrite: true }),
  "resume: over a folder, with no swap": conversion(
    "out",
    { ...FOLDER, resume: true, overwrite: true },
    { swaps: false },
  ),
  "resume: into an empty folder": conversion("out", { ...FOLDER, resume: true }, emptyFolder),
  "distributed: a new run folder": conversion("run", RUN, { worldSize: 2 }),
  "distributed: over a folder": conversion("out", { ...FOLDER, overwrite: true }, { worldSize: 2 }),
  "distributed: over a mount point": conversion(
    "mounted",
    { ...FOLDER, overwrite: true },
    { worldSize: 2, inPlace: true },
  ),
  "distributed: into an empty folder": conversion("out", FOLDER, { ...emptyFolder, worldSize: 2 }),
  "import: a new run folder": importing({}),
  "import: over another": importing({ overwrite: true }),
  "import: over another, with no swap": { ...importing({ overwrite: true }), swaps: false },
  "repair: into a new folder": {
    job: (root) => repair(lost, path.join(root, "out"), { indexFrom: older }),
    targets: ["out"],
  },
  "prune: two of three steps": {
    prepare: (root) => saveSteps(root, 1, 2, 3),
    job: (root) => prune(path.join(root, "run"), { keep: 1 }),
    targets: [step(1), step(2)],
    check: async (root) =>
      expect(await latest(path.join(root, "run"), { verify: true })).toMatchObject({ iteration: 3 }),
  },
  "prune: beside a step that fails its checksums, and a user's file": {
    async prepare(root) {
      await saveSteps(root, 1, 2, 3, 4);
      fs.writeFileSync(path.join(root, step(1), "eval.csv"), "0.93");
      await flipElement(path.join(root, step(4)));
    },
    job: (root) => prune(path.join(root, "run"), { keep: 1 }),
    targets: [step(2)],
  },
  "prune: a Trainer's steps": {
    prepare: async (root) => fs.cpSync(await makeTrainerRun([1, 2, 3]), path.join(root, "run"), { recursive: true }),
    job: (root) => prune(path.join(root, "run"), { keep: 1 }),
    targets: ["run/checkpoint-1", "run/checkpoint-2"],
  },
  "save: the first": { job: (root) => save(root, 1), targets: [step(1), TRACKER], check: resumes(undefined, 1) },
  "save: in the background": {
    prepare: (root) => saveSteps(root, 1),
    job: (root) => save(root, 2, { method: "saveAsync" }),
    targets: [step(2), TRACKER],
    check: resumes(1, 2),
  },
  "save: the same step again": sameStepAgain,
  "save: the same step again, with no swap": { ...sameStepAgain, swaps: false },
  "save: with retention": {
    prepare: (root) => saveSteps(root, 1),
    job: (root) => save(root, 2, { keep: 1 }),
    targets: [step(1), step(2), TRACKER],
    optional: [step(1)],
    check: resumes(1, 2),
  },
};

const totals = {};
afterAll(() => console.table(totals));

test.each(Object.keys(SCENARIOS))("%s", async (name) => {
  const counts = await tryEveryFault(SCENARIOS[name]);
  totals[name.split(":")[0]] ??= { errors: 0, kills: 0, powerCuts: 0 };
  for (const [kind, count] of Object.entries(counts)) {
    expect(count).toBeGreaterThan(2);
    totals[name.split(":")[0]][kind] += count;
  }
});
