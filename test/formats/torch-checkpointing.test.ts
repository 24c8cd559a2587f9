import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { convert, open, verify } from "../../src/index.ts";
import { counting, refusal, saveTorch } from "../support/checkpoints.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const [BARE, DEFAULT] = ["torch-checkpointing/safetensors", "torch-checkpointing/no-metadata"];

async function folderOf(files, folder = scratch()) {
  for (const [name, state] of Object.entries(files)) {
    fs.rmSync(path.join(folder, name), { force: true });
    await saveTorch(path.join(folder, name), state);
  }
  return folder;
}

test.each([
  [DEFAULT, ["model_0.pt"], /file of rank 0 is missing/],
  [DEFAULT, ["model_1.pt", "step_1.pt"], /files of rank 1 are missing/],
  [BARE, ["model_1.safetensors"], /file of rank 1 is missing/],
])("%s without %s names the rank", async (name, files, reason) => {
  const folder = copyOfFixture(name);
  for (const file of files) fs.rmSync(path.join(folder, file));
  expect(await refusal(open(folder))).toMatchObject({ code: "damaged", reason: expect.stringMatching(reason) });
});

test.each([
  [DEFAULT, "model_1.pt"],
  [BARE, "model_1.safetensors"],
  [BARE, "metadata.pkl"],
])("%s with %s cut short is damaged", async (name, file) => {
  const folder = copyOfFixture(name);
  fs.truncateSync(path.join(folder, file), fs.statSync(path.join(folder, file)).size - 30);
  expect((await verify(folder)).findings).toMatchObject([{ file: path.join(folder, file) }]);
});

test("ranks at different steps are mixed", async () => {
  const folder = await folderOf({ "step_1.pt": 1 }, copyOfFixture(DEFAULT));
  expect((await refusal(open(folder))).reason).toMatch(/mixed steps: rank 0 is at step 2, and rank 1 at 1/);
});

test("state that differs by rank is kept for each", async () => {
  const files = { "loader_0.pt": { at: 3, epoch: 1 }, "loader_1.pt": { at: 4, epoch: 1 } };
  const { objects } = await open(await folderOf(files, copyOfFixture(DEFAULT)));
  expect(Object.fromEntries(objects)).toEqual({
    step: 2,
    "loader.epoch": 1,
    "rank_0.loader.at": 3,
    "rank_1.loader.at": 4,
  });
});

test("bare shards are not taken for whole tensors", async () => {
  const shards = path.join(fixture(BARE).source, "model_0.safetensors");
  expect((await refusal(convert(shards, path.join(scratch(), "out.pt")))).reason).toMatch(/one rank's shards/);
  const folder = copyOfFixture(BARE);
  fs.rmSync(path.join(folder, "metadata.pkl"));
  expect((await refusal(open(folder))).reason).toMatch(/no metadata.pkl places them/);
});

test("unsharded files are ranks only if their weights are the same", async () => {
  const saved = (first) =>
    folderOf({ "model_0.pt": { w: counting([2, 2]) }, "model_1.pt": { w: counting([2, 2], first) } });
  expect([...(await open(await saved(0))).tensors.keys()]).toEqual(["model.w"]);
  expect((await refusal(open(await saved(1)))).message).toMatch(/If you meant one of its files/);
});

test("numbered files do not hide a checkpoint in a folder beside them", async () => {
  const folder = await folderOf({ "extra_0.pt": { w: counting([2, 2]) }, "loader/state_0.pt": 1 });
  fs.cpSync(fixture("hf/llama-gqa").source, path.join(folder, "model"), { recursive: true });
  expect((await open(folder)).format).toBe("hf");
});
