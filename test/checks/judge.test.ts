// Every command judges a step by the same checks.
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { judgeStep } from "../../src/checks/judge.ts";
import { verifyPlace } from "../../src/checks/verify.ts";
import { Checkpointer, convert, runRanks, shard, verify } from "../../src/index.ts";
import { localStorage } from "../../src/storage/local.ts";
import { locate } from "../../src/storage/locate.ts";
import { Place } from "../../src/storage/place.ts";
import { cast } from "../../src/tensor/tensor.ts";
import { counting, saveDcp, saveSafetensors, saveTorch, tensorOf } from "../support/checkpoints.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { convertRefusal, flipElement, floats, inScratch, kindsFound } from "./support.ts";

const faultOf = async (step, options = {}) => (await judgeStep(await locate(step), options)).fault?.message;
const zero = (file) => fs.writeFileSync(file, Buffer.alloc(fs.statSync(file).size));
const convertWeights = (source) => convert(source, inScratch("a.safetensors"), { weightsOnly: true, sync: false });

function firstStepOf(name) {
  const run = copyOfFixture(name);
  return path.join(run, fs.readdirSync(run).filter((each) => each.startsWith("iter_"))[0]);
}

async function expectAllRefuse(step, kind, cause) {
  expect(await kindsFound(step)).toContain(kind);
  expect(await faultOf(step)).toMatch(cause);
  expect((await convertRefusal(step)).message).toMatch(cause);
}

test("each cost finds what the one before it cannot", async () => {
  const costs = ["index", "small-reads", "all-data"];
  const foundAt = async (step) => Promise.all(costs.map(async (cost) => Boolean(await faultOf(step, { cost }))));
  const save = (value = 1) => saveDcp(inScratch("step"), { model: { weight: floats(value, 2) } });
  const [cut, zeroed, flipped] = [await save(), await save(), await save()];
  fs.truncateSync(path.join(cut, "__0_0.distcp"), 10);
  zero(path.join(zeroed, "__0_0.distcp"));
  await flipElement(flipped, "model.weight");
  expect(await foundAt(cut)).toEqual([true, true, true]);
  expect(await foundAt(zeroed)).toEqual([false, true, true]);
  expect(await foundAt(flipped)).toEqual([false, false, true]);
  expect(await foundAt(await save(Number.NaN))).toEqual([false, false, true]);
  expect(await foundAt(await save())).toEqual([false, false, false]);
});

test("a step with an actor and a critic needs both", async () => {
  const run = inScratch("run");
  const step = path.join(run, "global_step_2");
  const [actor, critic] = ["actor", "critic"].map((part) => path.join(step, part));
  for (const part of [actor, critic]) await saveDcp(part, { model: { weight: counting([2, 2]) } });
  fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), "2");
  for (const given of [run, step]) expect(await verify(given)).toMatchObject({ ok: true, path: step, tensors: 2 });
  const { file } = await flipElement(critic);
  expect((await verify(run)).findings).toMatchObject([{ kind: "checksum", file }]);
  expect(await kindsFound(actor)).toEqual([]);
  fs.rmSync(critic, { recursive: true });
  fs.mkdirSync(critic);
  expect(await faultOf(step)).toContain("critic");
  expect((await verify(step)).findings).toMatchObject([{ file: critic }]);
});

describe("a rank's extra state", () => {
  test.each([zero, (file) => fs.writeFileSync(file, "something else entirely")])("must open", async (damage) => {
    const step = firstStepOf("run-dir/two-iterations");
    damage(path.join(step, "extra_state/extra_state_rank_1.pt"));
    await expectAllRefuse(step, "unreadable", /extra_state_rank_1/);
    await convertWeights(step);
  });

  test("is missed even if it is the last rank's, and also after a conversion to more ranks", async () => {
    const [run, wider] = [inScratch("run"), inScratch("wider")];
    await runRanks(2, async (group) => {
      const checkpointer = new Checkpointer(run, { group, sync: false });
      const weight = shard(Float32Array.of(1, 2), { shape: [4], offset: [2 * group.rank], size: [2] });
      await checkpointer.save({ model: { weight }, extraState: { position: group.rank } }, { iteration: 1 });
      await checkpointer.close();
    });
    await convert(run, wider, { to: "dcp", ranks: 4, sync: false });
    for (const step of [path.join(run, "iter_0000001"), wider]) {
      expect(await kindsFound(step)).toEqual([]);
      fs.rmSync(path.join(step, "extra_state/extra_state_rank_1.pt"));
      await expectAllRefuse(step, "unreadable", /extra_state_rank_1/);
    }
  });
});

test.each(["megatron/dist-dp2-dp-reshardable", "megatron/nemo2-llama"])("%s needs its metadata.json", async (name) => {
  const source = copyOfFixture(name);
  const file = fs
    .readdirSync(source, { recursive: true, encoding: "utf8" })
    .find((it) => it.endsWith("/metadata.json"));
  fs.rmSync(path.join(source, file));
  await expectAllRefuse(source, "unreadable", /metadata\.json/);
});

test("every parameter with state must be in a group of its own optimizer", async () => {
  const optimizer = (trained, ...groups) => ({
    state: Object.fromEntries(trained.map((name) => [name, { exp_avg: floats(0) }])),
    param_groups: groups.map((params) => ({ lr: 0.5, params })),
  });
  const save = (optimizers) => saveDcp(inScratch("dcp"), { model: { a: floats(1), b: floats(2) }, ...optimizers });
  for (const sound of [
    { optimizer: optimizer(["a", "b"], ["a"], ["b"]) },
    { optimizer: optimizer(["a"], ["a", "b"]) },
    { optimizer_0: optimizer(["a"], ["a"]), optimizer_1: optimizer(["b"], ["b"]) },
  ]) {
    expect(await kindsFound(await save(sound))).toEqual([]);
  }
  const source = await save({ optimizer: optimizer(["a", "b"], ["b"]) });
  await expectAllRefuse(source, "param-groups", /no group lists a,/);
  await convertWeights(source);
  const checkpointer = new Checkpointer(inScratch("run"));
  const model = { a: new Float32Array(1), b: new Float32Array(1) };
  await checkpointer.load({ model }, { from: source, finetune: true });
  await checkpointer.close();
  expect(model.b[0]).toBe(2);
});

describe("a model's folder with its weights in two forms", () => {
  const large = (last) =>
    tensorOf(
      Float32Array.from({ length: 4096 }, (_, at) => (at === 4095 ? last : at / 7)),
      [64, 64],
    );
  async function saveBoth(weight, other) {
    const file = await saveSafetensors(inScratch("model.safetensors"), { "fc.weight": weight });
    await saveTorch(path.join(path.dirname(file), "pytorch_model.bin"), { "fc.weight": other, "tied.weight": other });
    return path.dirname(file);
  }

  test("is sound if one is the other rounded, or was never downloaded", async () => {
    const source = await saveBoth(cast(large(1), "bfloat16"), large(1));
    expect(await kindsFound(source)).toEqual([]);
    fs.truncateSync(path.join(source, "pytorch_model.bin"), 100);
    expect(await kindsFound(source)).toEqual([]);
    await convertWeights(source);
  });

  test("is refused if they differ", async () => {
    for (const other of [counting([64, 64]), counting([2])])
      await expectAllRefuse(await saveBoth(large(1), other), "stale-weights", /pytorch_model\.bin/);
    expect(await kindsFound(await saveBoth(large(1), large(2)))).toEqual(["stale-weights"]);
  });

  test("is refused if a single file hides newer shards", async () => {
    const source = await saveBoth(large(1), large(1));
    await saveSafetensors(path.join(source, "model-00001-of-00001.safetensors"), { "fc.weight": counting([64, 64]) });
    const index = { weight_map: { "fc.weight": "model-00001-of-00001.safetensors" } };
    fs.writeFileSync(path.join(source, "model.safetensors.index.json"), JSON.stringify(index));
    await expectAllRefuse(source, "stale-weights", /model\.safetensors\.index\.json/);
  });
});

test("verify says so where the storage gives no file times", async () => {
  const list = async (folder) =>
    new Map(Array.from(await localStorage.list(folder), ([name, info]) => [name, { ...info, modified: undefined }]));
  const { source } = fixture("dcp/fsdp2-llama-adamw");
  const timeless = await verifyPlace(new Place(Object.assign(Object.create(localStorage), { list }), source));
  expect(timeless).toMatchObject({
    ok: true,
    unchecked: expect.arrayContaining([expect.stringMatching(/no file times/)]),
  });
  expect((await verify(source)).unchecked.join()).not.toContain("file times");
});
