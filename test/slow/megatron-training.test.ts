import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { lookup } from "../../src/encodings/pickle/values.ts";
import { hashTensors } from "../../src/engine/read.ts";
import { parseDistribOptim } from "../../src/formats/megatron/distrib-optim.ts";
import { Checkpointer, DistributedOptimizerState, LayerWiseOptimizerState, runRanks, shard } from "../../src/index.ts";
import { scalarTensor } from "../../src/state/scalars.ts";
import { localStorage } from "../../src/storage/local.ts";
import { saveTorch } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensorsAmong, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { filesIn, fixtureJob, readPt, tensorsOf } from "../training/megatron-support.ts";
import { failure, job, stepsOf, trackerOf } from "../training/support.ts";

const FLAT = ["torch-dp2", "torch-tp2-pp2-dp2", "torch-pp2-vpp2-tied", "torch-moe-ep2"];
const MEGATRON = { format: "megatron-torch" };

/** Everything in a distrib_optim.pt that Megatron reads. */
async function arraysIn(file) {
  const describeBuffer = async ({ parameterDType, gradientDType, states }) => {
    const hashes = await hashTensors(Array.from(states, ([name, tensor]) => ({ name, tensor })));
    return [parameterDType, gradientDType, [...states.keys()], hashes];
  };
  return Promise.all(parseDistribOptim(await readPt(file)).map((it) => it && Promise.all(it.map(describeBuffer))));
}

async function writeTorch(content) {
  const file = path.join(scratch(), "edited.pt");
  await saveTorch(file, content);
  return file;
}

const PARAMETERS = [
  { name: "a", shape: [7, 30], dtype: "bfloat16" },
  { name: "b", shape: [30, 7], dtype: "bfloat16" },
  { name: "c", shape: [5], dtype: "bfloat16" },
  { name: "d", shape: [100], dtype: "bfloat16" },
];

/** Each element of each state of each parameter gets a value of its own. */
const valueAt = (name, key, index) => (name.charCodeAt(0) + 3 * key.length + index) % 251;

function filled(optimizer) {
  for (const { parameter, start, state } of optimizer.owned)
    for (const key in state)
      for (const at of state[key].keys()) state[key][at] = valueAt(parameter.name, key, start + at);
  return optimizer;
}

const flat = (group, options = {}, parameters = PARAMETERS) =>
  new DistributedOptimizerState(parameters, { group, ...options });
const layerWise = (group, params = PARAMETERS) =>
  new LayerWiseOptimizerState([{ paramGroups: [{ params, lr: 1, betas: [0.9, 0.99], step: 0 }] }], { group });
const model = (value = 0) => ({ w: Float32Array.of(value) });
const isZero = ({ owned }) => owned.every(({ state }) => state.param.every((value) => value === 0));

describe("buckets", () => {
  test.each(FLAT)("lie where Megatron put them in %s", async (name) => {
    const { placement } = readJson(path.join(fixture(`megatron/${name}`).folder, "megatron.json"));
    const perRank = await fixtureJob(name, {}, ({ state }) =>
      state.optimizer
        .filter(({ options, buckets }) => options.group.rank === 0 && buckets.length > 0)
        .map(({ buckets }) =>
          buckets.map(({ start, length, paddedLength, members }) => [
            start,
            paddedLength,
            length,
            members.map((it) => start + it.start),
          ]),
        ),
    );
    const real = placement.map(({ buffers }) =>
      buffers
        .flat()
        .map((it) => [
          it.start,
          it.numel,
          it.numel_unpadded,
          Object.values(it.params).map((range) => Number.parseInt(range, 10)),
        ]),
    );
    expect(perRank.flat()).toEqual(real);
  });

  test("give each element to one rank", async () => {
    const owned = await runRanks(3, (group) =>
      flat(group).owned.map((it) => `${it.parameter.name} ${it.start}+${it.length}`),
    );
    expect(owned).toEqual([["d 0+100", "c 0+5", "b 0+64"], ["b 64+146", "a 0+64"], ["a 64+146"]]);
  });

  test.each([
    [[...PARAMETERS, PARAMETERS[0]], {}, /listed twice/],
    [[{ name: "a", shape: [2] }], {}, /a name, a shape and a dtype/],
    [[PARAMETERS[0], { ...PARAMETERS[1], expertParallel: true }], {}, /share no buffer/],
    [PARAMETERS, { bucketSize: 0 }, /bucketSize must be/],
    [PARAMETERS, { states: { step: "float32" } }, /cannot be called step/],
    [PARAMETERS, { states: { m: "int32" } }, /floating dtype/],
  ])("refuse bad input: %#", (parameters, options, message) => {
    expect(() => flat(undefined, options, parameters)).toThrow(message);
  });
});

describe("gather and scatter", () => {
  test.each([1, 2, 5])("the gather on %i ranks reproduces the arrays of Megatron's file", async (dp) => {
    const file = path.join(scratch(), "distrib_optim.pt");
    await fixtureJob("torch-dp2", { dp }, ({ expected }) => expected.optimizer[0].gather(file, { memory: 4096 }));
    expect(await arraysIn(file)).toEqual(
      await arraysIn(filesIn(fixture("megatron/torch-dp2").source, "distrib_optim.pt")[0]),
    );
  });

  test.each(["torch-dp2", "torch-v05-legacy-dp3", "torch-moe-ep2"])("the scatter of %s fills 4 ranks", async (name) => {
    await fixtureJob(name, { dp: 4 }, async ({ state, expected, source, group }) => {
      const files = filesIn(source, "distrib_optim.pt");
      expect(await state.optimizer[0].scatter(files[0], { memory: 4096 })).toEqual({ warnings: [] });
      if (files.length > 1) await state.optimizer[1].scatter(files[group.rank % 2]);
      expect(tensorsOf(state).owned).toEqual(tensorsOf(expected).owned);
    });
  });

  test("take any state names and dtypes, to other ranks, buckets and order", async () => {
    const file = path.join(scratch(), "state.pt");
    const states = { momentum: "bfloat16", preconditioner: "float64" };
    await runRanks(3, (group) => filled(flat(group, { states, bucketSize: 100 })).gather(file));
    await runRanks(2, async (group) => {
      const make = () => flat(group, { states }, PARAMETERS.toReversed());
      const optimizer = make();
      expect(await optimizer.scatter(file)).toEqual({ warnings: [] });
      expect(optimizer.owned).toEqual(filled(make()).owned);
      expect((await failure(flat(group).scatter(file))).message).toMatch(
        /optimizer\.state\.d\.param.*does not have it/,
      );
    });
  });

  test("rank 0 never holds more than a small part of a buffer", async () => {
    const [file, memory] = [path.join(scratch(), "state.pt"), 2 ** 14];
    const received = await runRanks(3, async (group) => {
      const buffers = new Set();
      const exchange = group.exchange.bind(group);
      group.exchange = (it) => {
        for (const { bytes } of [...(it.receive ?? []), ...(it.send ?? [])])
          if (bytes.length > 24) buffers.add(bytes.buffer);
        return exchange(it);
      };
      const optimizer = filled(flat(group, {}, [{ name: "a", shape: [60000], dtype: "bfloat16" }]));
      await optimizer.gather(file, { memory });
      const gathering = Math.max(...Array.from(buffers, (it) => it.byteLength));
      buffers.clear();
      await optimizer.scatter(file, { memory });
      return [gathering, Math.max(...Array.from(buffers, (it) => it.byteLength))];
    });
    for (const largest of received[0]) expect(largest > 0 && largest <= memory).toBe(true);
  });

  test("a changed order of parameters is refused, though the total is the same", async () => {
    const change = (list) => list.map((_, at) => list[{ 2: 8, 8: 2 }[at] ?? at]);
    await fixtureJob("torch-dp2", { change }, async ({ state, source, checkpointer }) => {
      const [file] = filesIn(source, "distrib_optim.pt");
      for (const call of [() => state.optimizer[0].scatter(file), () => checkpointer.load(state)])
        expect((await failure(call())).message).toMatch(
          /linear_proj\.weight.*master does not round to the saved weight/,
        );
      expect(isZero(state.optimizer[0])).toBe(true);
    });
  });

  test("a failure on rank 0 reaches every rank, and leaves the group usable", async () => {
    const folder = scratch();
    fs.writeFileSync(path.join(folder, "kept"), "");
    const [file] = filesIn(fixture("megatron/torch-dp2").source, "distrib_optim.pt");
    await runRanks(3, async (group) => {
      expect((await failure(flat(group).scatter(file))).message).toMatch(
        /holds 4704 elements, where its 4 parameters take 658/,
      );
      expect((await failure(flat(group).scatter(`${folder}/absent`))).code).toBe("not-found");
      expect((await failure(flat(group).gather(folder))).code).toBe("exists");
      const odd = flat(group, { bucketSize: 100 + group.rank });
      expect((await failure(odd.gather(`${folder}/odd`))).message).toMatch(/ranks 0 and 1 differ/);
      expect(await flat(group).gather(`${folder}/fine`)).toBeUndefined();
    });
    expect(fs.readdirSync(folder)).toEqual(["fine", "kept"]);
  });

  /** A file as Megatron or MindSpore would write it: with no names, and the length in a tensor. */
  async function withoutNames(file) {
    const content = await readPt(file);
    for (const [key, byDType] of content) {
      for (const arrays of typeof key === "number" ? byDType.values() : []) {
        arrays.delete("restitch_names");
        arrays.set("numel_unpadded", scalarTensor(arrays.get("numel_unpadded")));
      }
    }
    return writeTorch(content);
  }

  test("FP8 buffers are split and merged, with and without names", async () => {
    const names = [
      "embedding.word_embeddings",
      "decoder.layers.0.mlp.linear_fc1",
      "decoder.layers.0.mlp.linear_fc2",
      "output_layer",
    ];
    const list = (fp8) =>
      names.map((name, at) => ({
        name: `${name}.weight`,
        shape: [9, 5 + at],
        dtype: fp8 && name.includes("linear") ? "float8_e4m3fn" : "bfloat16",
      }));
    for (const fp8 of [false, true]) {
      const file = path.join(scratch(), "state.pt");
      await runRanks(2, (group) => filled(flat(group, {}, list(fp8))).gather(file));
      expect((await arraysIn(file))[0].map(([dtype]) => dtype)).toEqual(fp8 ? ["bfloat16", "uint8"] : ["bfloat16"]);
      for (const from of [file, await withoutNames(file)]) {
        await runRanks(3, async (group) => {
          const optimizer = flat(group, {}, list(!fp8));
          const { warnings } = await optimizer.scatter(from);
          expect(optimizer.owned).toEqual(filled(flat(group, {}, list(!fp8))).owned);
          expect(warnings).toEqual(from === file ? [] : [expect.stringMatching(/^only lengths were checked/)]);
        });
      }
    }
  });

  test.each([
    ['{"version":2}', "unsupported"],
    ["{", "damaged"],
    ['{"version":1,"parameters":[{"name":"a","dtype":"bfloat16","shape":[7,30],"at":600}]}', "damaged"],
  ])("the record of names %s is %s", async (names, code) => {
    const file = path.join(scratch(), "state.pt");
    await flat(undefined).gather(file);
    const content = await readPt(file);
    for (const arrays of lookup(content, 0).values()) arrays.set("restitch_names", names);
    expect((await failure(flat(undefined).scatter(await writeTorch(content)))).code).toBe(code);
  });
});

describe("the megatron-torch format", () => {
  test.each(FLAT)("a save of %s has Megatron's files and arrays, and reads as the same model", async (name) => {
    const [run, { source, tensors }] = [scratch(), fixture(`megatron/${name}`)];
    await fixtureJob(name, { run }, async ({ expected, checkpointer, plainArgs }) => {
      await checkpointer.saveAsync({ ...expected, args: plainArgs }, { iteration: 2 });
      for (const { state } of expected.optimizer.flatMap((it) => it.owned)) state.param.fill(-1);
      for (const { data } of Object.values(expected.model ?? expected.model0)) data.fill(1);
    });
    const listing = (folder) => fs.readdirSync(folder, { recursive: true }).sort();
    expect(listing(run)).toEqual(listing(source));
    const [ours, real] = [run, source].map((folder) => Promise.all(filesIn(folder, "distrib_optim.pt").map(arraysIn)));
    expect(await ours).toEqual(await real);
    expectTensorsAmong(await describeTensors(run), tensors);
  });

  test.each([
    ["torch-dp2", { dp: 3, bucketSize: 2000 }],
    ["torch-v05-legacy-dp3", { dp: 2 }],
    ["torch-tp2-pp2-dp2", { dp: 1 }],
    ["torch-pp2-vpp2-tied", { dp: 2 }],
    ["torch-moe-ep2", { dp: 4 }],
    ["layerwise-dp2", { dp: 1 }],
    ["layerwise-dp2", { dp: 3 }],
    ["layerwise-dp3-same-state", { dp: 2 }],
  ])("Megatron's %s loads as %j, and then our own save of it", async (name, options) => {
    const run = scratch();
    await fixtureJob(name, { ...options, run }, async ({ state, expected, checkpointer, source }) => {
      state.args = {};
      const result = await checkpointer.load(state, { from: source });
      expect(result).toMatchObject({ iteration: 2, missing: [], warnings: [] });
      expect(tensorsOf(state)).toEqual(tensorsOf(expected));
      await checkpointer.save(state, { iteration: 2 });
    });
    expectTensorsAmong(await describeTensors(run), fixture(`megatron/${name}`).tensors);
    await fixtureJob(name, { run, dp: 2 }, async ({ state, expected, checkpointer }) => {
      await checkpointer.load(state);
      expect(tensorsOf(state)).toEqual(tensorsOf(expected));
      const { options, optimizers } = state.optimizer[0];
      const last = (optimizers?.at(-1) ?? options).paramGroups.at(-1);
      expect(last).toMatchObject(name.includes("v05") ? { lr: 0.001 } : { step: 2, wd_mult: 0, betas: [0.9, 0.999] });
    });
  });

  test.each(["layerwise-dp2", "layerwise-dp3-same-state"])("ranks own what Megatron's do in %s", async (name) => {
    const { placement } = readJson(path.join(fixture(`megatron/${name}`).folder, "megatron.json"));
    const owned = await fixtureJob(name, {}, ({ state }) => state.optimizer[0].owned.map((it) => it.parameter.name));
    expect(owned).toEqual(
      owned.map((_, dp) => placement.filter((it) => it.dp === dp).flatMap((it) => it.param_groups.flat())),
    );
  });

  test("layer-wise files of Megatron's are refused for another order of parameters", async () => {
    await fixtureJob("layerwise-dp2", { change: (list) => list.toReversed() }, async ({ state, checkpointer }) => {
      expect((await failure(checkpointer.load(state))).message).toMatch(/master does not round to the saved weight/);
    });
  });

  test.each([
    [{ cp: 2 }, 4, 2, ["mp_rank_00"]],
    [{ tp: 2, etp: 1, ep: 2 }, 4, 6, ["mp_rank_00_000", "mp_rank_01_001"]],
    [{ pp: 2, ep: 2 }, 8, 4, ["mp_rank_00_000_000", "mp_rank_00_000_001", "mp_rank_00_001_000", "mp_rank_00_001_001"]],
  ])("at %j, both kinds of state go from %i ranks to %i", async (parallelism, before, after, folders) => {
    const { tp = 1, pp = 1, ep = 1, etp = tp } = parallelism;
    const build = async (group, isLayerWise) => {
      const [stage, at] = [Math.floor(group.rank / (group.size / pp)), group.rank % (group.size / pp)];
      const places = [
        [stage, at % tp],
        [stage, at % (etp * ep)],
      ];
      const [dense, expertGroup] = [await group.split(`${places[0]}`), await group.split(`${places[1]}`)];
      const list = PARAMETERS.map((it, index) => ({ ...it, expertParallel: ep > 1 && index < 2 }));
      const chain = isLayerWise
        ? [
            new LayerWiseOptimizerState([{ paramGroups: [{ params: list.toReversed() }] }], {
              group: dense,
              expertGroup,
            }),
          ]
        : [dense, expertGroup].map((own, kind) =>
            flat(
              own,
              {},
              list.filter((it) => +it.expertParallel === kind),
            ),
          );
      const fill = () => {
        for (const { parameter, state } of chain.flatMap((it) => filled(it).owned))
          state.exp_avg.fill(Number(places[+parameter.expertParallel].join("")));
      };
      return { state: { model: model(), optimizer: chain }, fill };
    };
    for (const isLayerWise of [false, true]) {
      const [run, options] = [scratch(), { ...MEGATRON, parallelism }];
      await job(
        before,
        run,
        async (checkpointer, group) => {
          const { state, fill } = await build(group, isLayerWise);
          fill();
          await checkpointer.save(state, { iteration: 1 });
        },
        options,
      );
      expect(fs.readdirSync(`${run}/iter_0000001`)).toEqual(folders);
      await job(
        after,
        run,
        async (checkpointer, group) => {
          const [{ state }, twin] = [await build(group, isLayerWise), await build(group, isLayerWise)];
          twin.fill();
          expect(await checkpointer.load(state)).toMatchObject({ missing: [], unused: [], warnings: [] });
          expect(tensorsOf(state)).toEqual(tensorsOf(twin.state));
        },
        options,
      );
    }
  });

  describe.each([
    ["distributed", (group) => flat(group, { paramGroups: [{ step: 0 }] }), "distrib_optim.pt"],
    ["layer-wise", layerWise, "layer_wise_optimizer_1.pt"],
  ])("with a %s optimizer", (_, make, sideFile) => {
    const groupOf = (optimizer) => (optimizer.optimizers?.[0] ?? optimizer.options).paramGroups[0];
    const save = (run, iteration, options = {}, change = (state) => state) =>
      job(
        2,
        run,
        (checkpointer, group) => {
          const optimizer = filled(make(group));
          groupOf(optimizer).step = 5;
          const state = { model: model(7), optimizer, args: { samples: 9 }, extraState: { rank: group.rank } };
          return checkpointer.save(change(state), { iteration });
        },
        { ...MEGATRON, ...options },
      );
    const load = async (run, options = {}, change = (state) => state) => {
      const [, last] = await job(
        2,
        run,
        async (checkpointer, group) => {
          const state = { model: model(), optimizer: make(group), args: { samples: 0 }, extraState: { rank: -1 } };
          const result = await checkpointer.load(change(state), options).catch((error) => ({ error: error.message }));
          const { optimizer, args, extraState } = state;
          const found = [state.model.w[0], !isZero(optimizer), groupOf(optimizer).step, args.samples, extraState.rank];
          return { ...result, found };
        },
        MEGATRON,
      );
      return last;
    };
    const [ALL, WEIGHTS, NOTHING] = [
      [7, true, 5, 9, 1],
      [7, false, 0, 0, -1],
      [0, false, 0, 0, -1],
    ];
    const withoutOptimizer = (state) => ({ ...state, optimizer: undefined });

    test("a fine-tune and a release load weights alone, and any folder can be loaded from", async () => {
      const run = scratch();
      await save(run, 5);
      expect(await load(run)).toMatchObject({ iteration: 5, found: ALL, unused: [] });
      expect(await load(run, { finetune: true })).toMatchObject({ iteration: 0, release: false, found: WEIGHTS });
      expect(await load(run, {}, withoutOptimizer)).toMatchObject({
        iteration: 5,
        unused: ["optimizer"],
        found: [7, false, 0, 9, 1],
      });
      await save(run, "release");
      expect(fs.readdirSync(`${run}/release`, { recursive: true })).toEqual([
        "mp_rank_00",
        "mp_rank_00/model_optim_rng.pt",
      ]);
      expect(await load(run)).toMatchObject({ iteration: 5, found: ALL });
      expect(await load(run, { iteration: "release" })).toMatchObject({ iteration: 0, release: true, found: WEIGHTS });
      expect(await load(scratch(), { from: `${run}/iter_0000005` })).toMatchObject({ iteration: 5, found: ALL });
    });

    test("a loss scaler is loaded, and saved again as Megatron keeps it", async () => {
      const run = scratch();
      const scalerOf = ({ optimizer }) => (optimizer.optimizers?.[0] ?? optimizer.options).gradScaler;
      await save(run, 5, {}, (state) => {
        Object.assign(scalerOf(state), { scale: 1024, growth_tracker: 7 });
        return state;
      });
      const again = async (checkpointer, group) => {
        const state = { model: model(), optimizer: make(group) };
        await checkpointer.load(state);
        expect(scalerOf(state)).toEqual({ scale: Float32Array.of(1024), growth_tracker: 7 });
        await checkpointer.save(state, { iteration: 6 });
      };
      await job(3, run, again, MEGATRON);
      const file = await readPt(`${run}/iter_0000006/mp_rank_00/model_optim_rng.pt`);
      expect(lookup(file, "optimizer", "grad_scaler", "scale")).toMatchObject({ dtype: "float32", shape: [1] });
    });

    test("a flipped bit in its side file fails the load", async () => {
      const run = scratch();
      await save(run, 5);
      const file = `${run}/iter_0000005/mp_rank_00/${sideFile}`;
      const bytes = fs.readFileSync(file);
      bytes[bytes.indexOf(Buffer.from(Float32Array.of(200, 201).buffer))] ^= 1;
      fs.writeFileSync(file, bytes);
      expect((await load(run)).error).toMatch(/fail their checksum/);
    });

    test("a save without it writes no side file, and a load does not pass over that", async () => {
      const run = scratch();
      await save(run, 5, {}, withoutOptimizer);
      expect(fs.readdirSync(`${run}/iter_0000005/mp_rank_00`)).toEqual(["model_optim_rng.pt"]);
      expect(await load(run)).toEqual({ error: expect.stringMatching(/to fill the optimizer from/), found: NOTHING });
      expect((await load(run, { strict: false })).missing).toContain("optimizer.state.a.exp_avg");
    });

    test("a step that lacks a side file is unfinished, and retention goes by that", async () => {
      const run = scratch();
      for (const iteration of [1, 2, 3]) await save(run, iteration);
      fs.rmSync(`${run}/iter_0000003/mp_rank_00/${sideFile}`);
      expect(await load(run)).toEqual({
        error: expect.stringContaining(`lacks mp_rank_00/${sideFile}`),
        found: NOTHING,
      });
      expect(await load(run, { fallback: true })).toMatchObject({ iteration: 2, found: ALL });
      await save(run, 4, { keep: 2 });
      expect(stepsOf(run)).toEqual(expect.arrayContaining(["iter_0000002", "iter_0000004"]));
      expect(stepsOf(run)).not.toContain("iter_0000001");
    });

    test("a side file that cannot be written fails all ranks, and the step stays as it was", async () => {
      const run = scratch();
      await save(run, 5);
      const create = (file, ...rest) =>
        file.endsWith(sideFile) ? Promise.reject(new Error("disk full")) : localStorage.create(file, ...rest);
      await job(
        2,
        run,
        async (checkpointer, group) => {
          const error = await failure(checkpointer.save({ model: model(1), optimizer: make(group) }, { iteration: 5 }));
          expect(error.message).toMatch(/disk full/);
          expect(await checkpointer.canResume()).toBe(true);
        },
        { ...MEGATRON, overwrite: true, storage: { ...localStorage, create } },
      );
      expect([trackerOf(run), stepsOf(run)]).toEqual(["5", ["iter_0000005"]]);
      expect(await load(run)).toMatchObject({ found: ALL });
    });

    test("a stage whose optimizer is a stub has no side file", async () => {
      const run = scratch();
      await job(
        4,
        run,
        async (checkpointer, group) => {
          const own = await group.split(group.rank >> 1);
          const build = () =>
            group.rank < 2 ? make(own) : make === layerWise ? layerWise(own, []) : flat(own, {}, []);
          await checkpointer.save({ model: model(), optimizer: filled(build()) }, { iteration: 1 });
          const optimizer = build();
          await checkpointer.load({ model: model(), optimizer });
          expect(optimizer.owned).toEqual(filled(build()).owned);
        },
        { ...MEGATRON, parallelism: { pp: 2 } },
      );
      expect(fs.readdirSync(`${run}/iter_0000001/mp_rank_00_000`)).toContain(sideFile);
      expect(fs.readdirSync(`${run}/iter_0000001/mp_rank_00_001`)).toEqual(["model_optim_rng.pt"]);
    });
  });

  test("an optimizer that every rank holds whole stays in the model file", async () => {
    const [run, { source, tensors }] = [scratch(), fixture("megatron/torch-gpt2-tp2-plain-adam")];
    await fixtureJob("torch-gpt2-tp2-plain-adam", { run, dp: 2 }, async ({ state, checkpointer }) => {
      Object.assign(state, { optimizer: {}, args: {} });
      await checkpointer.load(state, { from: source });
      await checkpointer.save(state, { iteration: 2 });
    });
    expectTensorsAmong(await describeTensors(run), tensors);
  });

  test("layer-wise files from different saves are refused", async () => {
    const run = scratch();
    for (const [ranks, step] of [
      [3, 1],
      [2, 2],
      [2, 3],
    ]) {
      await job(
        ranks,
        run,
        (checkpointer, group) => {
          const optimizer = layerWise(group);
          optimizer.optimizers[0].paramGroups[0].step = step;
          return checkpointer.save({ model: model(), optimizer }, { iteration: step });
        },
        MEGATRON,
      );
    }
    const file = (step) => `${run}/iter_000000${step}/mp_rank_00/layer_wise_optimizer_1.pt`;
    for (const [step, message] of [
      [1, /from 3 data-parallel ranks, and the model from 2/],
      [2, /at steps 3 and 2/],
    ]) {
      fs.copyFileSync(file(step), file(3));
      await expect(
        job(1, run, (it, group) => it.load({ model: model(), optimizer: layerWise(group) }), MEGATRON),
      ).rejects.toThrow(message);
    }
  });

  test("another TP or PP is refused, since a rank's names would mean other weights", async () => {
    const run = copyOfFixture("megatron/torch-tp2-pp2-dp2");
    const load = (ranks, parallelism) => job(ranks, run, (it) => it.load({ model: {} }), { ...MEGATRON, parallelism });
    await expect(load(2, { tp: 2 })).rejects.toThrow(
      /4 rank folders are not those of TP 2, PP 1 and EP 1. Convert it first/,
    );
    await expect(load(4, { tp: 2, ep: 2 })).rejects.toThrow(/it has 2 pipeline ranks, and the job 1/);
  });

  test.each([
    [({ rank }) => ({ model: model(), optimizer: { exp_avg: Float32Array.of(rank) } }), /only one would be saved/],
    [() => ({ weights: model() }), /needs `model`/],
    [() => ({ model: { w: shard(new Float32Array(1), { shape: [2], size: [1] }) } }), /takes no shards/],
    [() => ({ model: model(), optimizer: flat(undefined) }), /rank 0 of 1 in its optimizer's group, and 0 of 2/],
    [(group) => ({ model: model(), optimizer: [flat(group), layerWise(group)] }), /one layer-wise state, or/],
    [(group) => ({ model: model(), optimizer: flat(group, {}, PARAMETERS.slice(group.rank)) }), /ranks 0 and 1 differ/],
  ])("a save refuses bad state: %#", async (stateOf, message) => {
    const run = scratch();
    await expect(job(2, run, (it, group) => it.save(stateOf(group), { iteration: 1 }), MEGATRON)).rejects.toThrow(
      message,
    );
    expect(fs.readdirSync(run)).toEqual([]);
  });

  test("bad options are refused at once", () => {
    expect(() => new Checkpointer("run", { parallelism: { tp: 2 } })).toThrow(/goes with `format/);
    expect(() => new Checkpointer("run", { format: "megatron" })).toThrow(/format is "dcp" or/);
    expect(() => new Checkpointer("run", { format: "megatron-torch", parallelism: { tp: 2 } })).toThrow(
      /1 ranks do not divide/,
    );
  });
});
