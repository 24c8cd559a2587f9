import fs from "node:fs";
import path from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { average, convert, steps, watch } from "../../src/index.ts";
import { localStorage } from "../../src/storage/local.ts";
import { cast } from "../../src/tensor/tensor.ts";
import {
  along,
  contentOf,
  counting,
  flipBit,
  parseSafetensors,
  refusal,
  saveDcp,
  saveSafetensors,
  saveTorch,
  tensorOf,
} from "../support/checkpoints.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { iterations, loseIndex, makeRun, makeTrainerRun, makeTrainingRun, stepAt } from "./support.ts";

const { fround } = Math;
const QUICK = { sync: false, to: "safetensors" } as const;
const valuesIn = (file, name, Type = Float32Array) => [
  ...new Type(Uint8Array.from(parseSafetensors(file).tensors[name].data).buffer),
];
const dataFile = (run, iteration) => path.join(stepAt(run, iteration), "__0_0.distcp");
const fileOf = (tensors) => saveSafetensors(path.join(scratch(), "model.safetensors"), tensors);
const output = () => path.join(scratch(), "out");

describe("average", () => {
  const values = [1, 2, 3].map((seed) => Float32Array.from({ length: 210 }, (_, at) => Math.sin(seed * at + seed)));

  test.each([
    [{}, (a, b, c) => fround(fround(a + b) + c) / 3],
    [
      { weights: [1, 2, 7] },
      (a, b, c) => fround(fround(a * fround(0.1)) + fround(b * fround(0.2))) + fround(c * fround(0.7)),
    ],
    [
      { ema: 0.9 },
      (...all) => all.reduce((sum, next) => fround(fround(sum * fround(0.9)) + fround(next * fround(1 - 0.9)))),
    ],
  ])("with %j, does torch's float32 arithmetic across formats, layouts and tiles", async (options, expected) => {
    const [a, b, c] = values.map((it) => ({ w: tensorOf(it, [5, 6, 7]) }));
    const sources = [
      await saveDcp(scratch(), { model: a }, along(2, 3)),
      await saveTorch(output(), b),
      await fileOf(c),
    ];
    const out = output();
    await average(sources, out, { ...QUICK, ...options, memory: 4096 });
    expect(valuesIn(out, "w")).toEqual(
      Array.from(values[0], (_, at) => fround(expected(...values.map((it) => it[at])))),
    );
  });

  test("rounds once, to the sources' dtype or the one asked for", async () => {
    const sources = await Promise.all([256, 1, 1, 1].map((it) => fileOf({ w: cast(counting([1], it), "bfloat16") })));
    const [narrow, wide] = [output(), output()];
    await average(sources, narrow, QUICK);
    await average(sources, wide, { ...QUICK, dtype: "float32" });
    expect([...parseSafetensors(narrow).tensors.w.data]).toEqual([0x82, 0x42]);
    expect(valuesIn(wide, "w")).toEqual([64.75]);
  });

  test("keeps float64 exact, and refuses to average it in float32 unasked", async () => {
    const [a, b] = await Promise.all(
      [0.1, 0.3].map((it) => fileOf({ w: tensorOf(Float64Array.of(it), [1], "float64") })),
    );
    const [same, narrow] = [output(), output()];
    await average([a, a], same, QUICK);
    expect(valuesIn(same, "w", Float64Array)).toEqual([0.1]);
    expect((await refusal(average([a, b], output(), QUICK))).message).toMatch(/float64 cannot be averaged/);
    await average([a, b], narrow, { ...QUICK, dtype: "float32" });
    expect(valuesIn(narrow, "w")).toEqual([fround(fround(0.1) + fround(0.3)) / 2]);
  });

  test("refuses sources whose sentence-transformers modules differ, since those are only copied", async () => {
    const model = async (start) => {
      const folder = path.dirname(await fileOf({ w: counting([2]) }));
      fs.writeFileSync(path.join(folder, "modules.json"), "[]");
      fs.mkdirSync(path.join(folder, "2_Dense"));
      await saveSafetensors(path.join(folder, "2_Dense/model.safetensors"), { w: counting([2], start) });
      return folder;
    };
    const [a, b, options] = [await model(0), await model(1), { sync: false, to: "hf" } as const];
    await average([a, await model(0)], output(), options);
    expect((await refusal(average([a, b], output(), options))).message).toMatch(/2_Dense.* differs between/);
    const { warnings } = await average([a, b], output(), { ...options, allow: ["misfit"] });
    expect(warnings.join()).toMatch(/2_Dense.* differs between/);
  });

  test("takes counters from the last source, and refuses what does not pair up", async () => {
    const model = (seen, changes = {}) =>
      fileOf({
        w: counting([2]),
        "bn.num_batches_tracked": tensorOf(Int32Array.of(seen), [], "int32"),
        ids: tensorOf(Int32Array.of(0, 1), [2], "int32"),
        ...changes,
      });
    const [first, out] = [await model(3), output()];
    await average([first, await model(9)], out, QUICK);
    expect(valuesIn(out, "bn.num_batches_tracked", Int32Array)).toEqual([9]);
    for (const changes of [
      { ids: tensorOf(Int32Array.of(0, 2), [2], "int32") },
      { w: counting([3]) },
      { more: counting([2]) },
    ]) {
      const [sources, names] = [[first, await model(9, changes)], Object.keys(changes)];
      expect((await refusal(average(sources, output(), QUICK))).tensor).toBe(names[0]);
      await average(sources, output(), { ...QUICK, exclude: names });
    }
    expect((await refusal(average([out, first], out, { ...QUICK, overwrite: true }))).reason).toMatch(/is the source/);
  });

  test("refuses adapters that are scaled differently", async () => {
    const adapter = async (lora_alpha) => {
      const folder = scratch();
      await saveSafetensors(path.join(folder, "adapter_model.safetensors"), {
        "q.lora_A.weight": counting([1, 2]),
        "q.lora_B.weight": counting([2, 1]),
      });
      fs.writeFileSync(
        path.join(folder, "adapter_config.json"),
        JSON.stringify({ peft_type: "LORA", r: 1, lora_alpha }),
      );
      return folder;
    };
    const first = await adapter(2);
    expect((await refusal(average([first, await adapter(4)], output(), QUICK))).reason).toMatch(/lora_alpha/);
    expect((await average([first, await adapter(2)], output(), QUICK)).warnings.join()).toMatch(/averaged apart/);
  });

  test("of a Megatron checkpoint and its export is that export", async () => {
    const { source } = fixture("megatron/dist-tp2-pp2-dp-reshardable");
    const [exported, out] = [output(), output()];
    await convert(source, exported, { to: "hf", sync: false });
    await average([exported, source], out, { to: "hf", sync: false });
    const [a, b] = [exported, out].map((folder) => contentOf(folder)["model.safetensors"]);
    expect(b).toBe(a);
  });

  test("of the last steps passes over unfinished ones, but not damaged ones", async () => {
    const [run, out] = [await makeRun([1, 2, 4, 8], null), output()];
    loseIndex(stepAt(run, 8));
    const { sources } = await average(run, out, { ...QUICK, last: 2 });
    expect([sources, valuesIn(out, "w")[0]]).toEqual([[stepAt(run, 2), stepAt(run, 4)], 3]);
    expect((await refusal(average(run, output(), { ...QUICK, last: 4 }))).reason).toMatch(/it has 3/);
    const file = dataFile(run, 2);
    flipBit(file, fs.readFileSync(file).indexOf(Buffer.from(Float32Array.of(2, 3, 4).buffer)));
    expect((await refusal(average(run, output(), { ...QUICK, last: 2 }))).code).toBe("damaged");
  });
});

describe("steps", () => {
  test("tells complete, damaged and unfinished steps apart", async () => {
    const run = await makeRun([1, 2, 3, 4], 3);
    fs.truncateSync(dataFile(run, 2), 100);
    loseIndex(stepAt(run, 4));
    const listed = (await steps(run)).steps;
    expect(listed.map(({ state }) => state)).toEqual(["complete", "damaged", "complete", "unfinished"]);
    const sizes = fs.readdirSync(stepAt(run, 1)).map((name) => fs.statSync(path.join(stepAt(run, 1), name)).size);
    expect(listed[0]).toMatchObject({ iteration: 1, path: stepAt(run, 1), bytes: sizes.reduce((a, b) => a + b) });
  });

  test("makes as many file calls for each step of a long run as of a short one", async () => {
    const spies = (["stat", "list", "open"] as const).map((name) => vi.spyOn(localStorage, name));
    onTestFinished(() => void vi.restoreAllMocks());
    const run = await makeRun([1]);
    const calls = [];
    for (let count = 2; count <= 12; count++) {
      fs.cpSync(stepAt(run, 1), path.join(run, `iter_${count}`), { recursive: true });
      if (count % 4 > 0) continue;
      vi.clearAllMocks();
      await steps(run);
      calls.push(spies.reduce((sum, spy) => sum + spy.mock.calls.length, 0));
    }
    expect(calls[1]).toBeGreaterThan(calls[0]);
    expect(calls[2] - calls[1]).toBe(calls[1] - calls[0]);
  });

  test("gives each weight's figures, around NaNs and a step that fails its checksum", async () => {
    const run = scratch();
    for (const [step, w] of [
      [3, 4, 0, 0, 0],
      [7, 7, 7, 7, 7],
      [3, -8, 0, 0, Number.NaN],
    ].entries()) {
      const optimizer = { state: { w: { exp_avg_sq: tensorOf(new Float32Array(5).fill(2 ** -100)) } } };
      await saveDcp(stepAt(run, step), { model: { w: tensorOf(Float32Array.from(w)) }, optimizer });
    }
    flipBit(dataFile(run, 1), fs.readFileSync(dataFile(run, 1)).indexOf(Buffer.from(Float32Array.of(7, 7).buffer)));
    const { steps: listed, alarms } = await steps(run, { stats: ["*w"] });
    expect(listed.map(({ state }) => state)).toEqual(["complete", "damaged", "complete"]);
    expect(listed[0].tensors).toMatchObject([
      { name: "model.w", rms: Math.sqrt(5), greatest: 4, nan: 0, change: undefined },
    ]);
    expect(listed[2].tensors).toMatchObject([
      { rms: Math.sqrt(73 / 4), greatest: 8, nan: 1, change: 12 / 5, secondMoment: 2 ** -100 },
    ]);
    expect(alarms).toMatchObject([{ iteration: 2, tensor: "model.w", kind: "non-finite" }]);
  });

  test("raises no alarm in a calm run, with its warm-up and its weights that start from zero", async () => {
    expect((await steps(await makeTrainingRun(), { stats: true })).alarms).toEqual([]);
  });

  test.each([20, 50, 80])("names a spike at step %i first", async (iteration) => {
    const { alarms } = await steps(await makeTrainingRun({ iteration, name: "layers.2.mlp" }), { stats: true });
    expect(alarms).toMatchObject([{ iteration, tensor: "layers.2.mlp" }]);
  });
});

describe("watch", () => {
  const OPTIONS = { ...QUICK, interval: 0.005 };
  const told = ({ steps: all }) => all.map(({ iteration, status }) => `${iteration} ${status}`).sort();

  test("exports every step once beside a trainer that keeps three, also when it is stopped and started again", async () => {
    const [run, out, converted] = [await makeRun([1]), output(), []];
    let newest = 1;
    const train = async () => {
      await saveDcp(stepAt(run, ++newest), { w: counting([4, 2], newest), step: newest });
      fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), String(newest));
      fs.rmSync(stepAt(run, newest - 3), { recursive: true, force: true });
    };
    const watchUntil = async (last, stopsMidway) => {
      const stop = new AbortController();
      const onStep = async ({ iteration, status }) => {
        if (status === "skipped") return;
        converted.push(`${iteration} ${status}`);
        if (newest < 7) await train();
        else if (iteration === last) stop.abort("stopped");
      };
      const onProgress = () => stopsMidway && converted.length === last && stop.abort("stopped");
      await expect(watch(run, out, { ...OPTIONS, signal: stop.signal, onStep, onProgress })).rejects.toBe("stopped");
    };
    await watchUntil(3, true);
    await train();
    await watchUntil(7, false);
    const all = [1, 2, 3, 4, 5, 6, 7];
    expect(converted).toEqual(all.map((it) => `${it} converted`));
    expect(fs.readdirSync(out).map((name) => valuesIn(path.join(out, name), "w")[0])).toEqual(all);
  });

  test("goes on past damaged, removed and unfinished steps, and leaves the run as it was", async () => {
    const [run, out] = [await makeRun([1, 2, 3, 4, 5], 4), output()];
    fs.truncateSync(dataFile(run, 2), 100);
    loseIndex(stepAt(run, 5));
    const onStep = () => fs.rmSync(stepAt(run, 3), { recursive: true, force: true });
    const first = await watch(run, out, { ...OPTIONS, once: true, onStep });
    expect(told(first)).toEqual(["1 converted", "2 damaged", "3 removed", "4 converted", "5 unfinished"]);
    const before = contentOf(run);
    expect(told(await watch(run, out, { ...OPTIONS, once: true, every: 2 }))).toEqual(["2 damaged", "4 skipped"]);
    await refusal(watch(run, path.join(stepAt(run, 1), "exports"), { ...OPTIONS, once: true }));
    expect(contentOf(run)).toEqual(before);
  });

  test("takes no folder of other things for an export", async () => {
    const [run, out] = [await makeRun([1, 2]), output()];
    fs.mkdirSync(stepAt(out, 1), { recursive: true });
    fs.writeFileSync(path.join(stepAt(out, 1), "eval.log"), "waiting");
    const once = async () => told(await watch(run, out, { ...OPTIONS, to: "dcp", once: true }));
    expect(await once()).toEqual(["1 failed", "2 converted"]);
    expect(await once()).toEqual(["1 failed", "2 skipped"]);
  });

  test("waits for a Trainer to finish its very first step", async () => {
    const run = await makeTrainerRun([5]);
    const state = path.join(run, "checkpoint-5/trainer_state.json");
    const once = async () => (await watch(run, output(), { ...OPTIONS, once: true })).steps;
    expect(iterations((await once()).filter(({ result }) => result))).toEqual([5]);
    fs.rmSync(state);
    expect(await once()).toMatchObject([{ status: "unfinished" }]);
  });
});
