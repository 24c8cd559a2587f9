// Folders in which a trainer keeps the weights, the optimizer and the rest apart.
import fs from "node:fs";
import { describe, expect, test } from "vitest";
import { openSnapshot } from "../../src/formats/open.ts";
import { convert, verify } from "../../src/index.ts";
import { inspect } from "../../src/operations/inspect.ts";
import { locate } from "../../src/storage/locate.ts";
import { counting, saveDcp, saveSafetensors, saveTorch, tensorOf } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const W = counting([2, 2]);
const adam = (name = "w", average = W) => ({
  state: { [name]: { step: tensorOf(Float32Array.of(3), []), exp_avg: average, exp_avg_sq: W } },
  param_groups: [{ lr: 0.5, params: [name] }],
});
const snapshotAt = async (path) => openSnapshot(await locate(path));
const namesIn = async (path) => (await snapshotAt(path)).entries.map(({ name }) => name);

const SAVES = {
  async full(step) {
    await saveSafetensors(`${step}/model.safetensors`, { published: W });
    await saveTorch(`${step}/pytorch_model_fsdp.bin`, { w: W });
    await saveTorch(`${step}/optimizer.bin`, adam());
  },
  async sharded(step) {
    await saveDcp(`${step}/pytorch_model_fsdp_0`, { model: { w: W } });
    await saveDcp(`${step}/optimizer_0`, { optimizer: adam() });
  },
};

describe("a Trainer's checkpoint", () => {
  test.each([
    ["full", "optimizer.bin", "published"],
    ["sharded", "optimizer_0/.metadata", "w"],
  ])("under FSDP, %s, goes to DeepSpeed whole, and exports without its optimizer", async (kind, part, weight) => {
    const [step, out] = [scratch(), scratch()];
    await SAVES[kind](step);
    fs.writeFileSync(`${step}/trainer_state.json`, "{}");
    for (const overwrite of [false, true]) await convert(step, `${out}/u`, { to: "deepspeed", sync: false, overwrite });
    expect(fs.readdirSync(`${out}/u`)).toEqual(["global_step3_universal", "latest_universal", "trainer_state.json"]);
    expect(await namesIn(`${out}/u`)).toContain("optimizer.state.w.exp_avg");

    fs.truncateSync(`${step}/${part}`, 40);
    expect((await verify(step)).findings).toContainEqual(expect.objectContaining({ file: `${step}/${part}` }));
    await convert(step, `${out}/hf`, { to: "hf", sync: false });
    expect(await namesIn(`${out}/hf`)).toEqual([weight]);
  });

  test("has its optimizer.pt searched for NaN", async () => {
    const step = scratch();
    await saveSafetensors(`${step}/model.safetensors`, { w: W });
    await saveTorch(`${step}/optimizer.pt`, adam("0", tensorOf(Float32Array.of(1, Number.NaN))));
    expect((await verify(step)).findings).toMatchObject([
      { kind: "non-finite", file: `${step}/optimizer.pt`, tensor: "state.0.exp_avg" },
    ]);
  });
});

test("Lightning's meta.pt is part of the state, in a single file and beside new shards", async () => {
  const [step, out] = [scratch(), scratch()];
  await saveDcp(step, { model: { w: W }, optimizer_0: adam() });
  await saveTorch(`${step}/meta.pt`, { "pytorch-lightning_version": "2.6.6", global_step: 3 });

  await convert(step, `${out}/one.ckpt`, { to: "torch", sync: false });
  expect(await namesIn(`${out}/one.ckpt`)).toEqual(
    expect.arrayContaining(["state_dict.w", "optimizer_states.0.state.w.exp_avg", "global_step"]),
  );
  await convert(step, `${out}/two`, { to: "dcp", ranks: 2, sync: false });
  expect(await namesIn(`${out}/two/meta.pt`)).toEqual(["pytorch-lightning_version", "global_step"]);
  expect((await namesIn(`${out}/two`)).sort()).toEqual((await namesIn(step)).sort());
});

test.each([
  ["one storage", (at) => saveTorch(`${at}/m.pt`, { a: W, b: W }), 4],
  ["a copy of the embedding", (at) => saveDcp(at, { "embed_tokens.weight": W, "lm_head.weight": W }), 4],
  ["a head of its own", (at) => saveDcp(at, { "embed_tokens.weight": W, "lm_head.weight": counting([2, 2], 1) }), 8],
])("inspect counts the parameters of a model with %s", async (_, save, count) => {
  const folder = scratch();
  await save(folder);
  const path = fs.existsSync(`${folder}/m.pt`) ? `${folder}/m.pt` : folder;
  expect((await inspect(await snapshotAt(path), [], {})).parameters).toBe(count);
});
