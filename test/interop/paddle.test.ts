import fs from "node:fs";
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { counting, saveTorch } from "../support/checkpoints.ts";
import { inspectJson } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { casesOf, fixture } from "./support/fixtures.ts";
import { pythonModule } from "./support/python.ts";

const paddle = pythonModule("paddle_files.py", { environment: "paddle" });
afterAll(paddle.close);

test("we read what Paddle writes today", async () => {
  const root = scratch();
  await paddle.call("make", { folder: root });
  expect(fs.readdirSync(root).map((name) => `paddle/${name}`)).toEqual(
    casesOf("paddle").filter((name) => !name.includes("release-")),
  );
  for (const name of fs.readdirSync(root)) {
    const expected = JSON.parse(fs.readFileSync(path.join(root, name, "expected.json"), "utf8"));
    expect(inspectJson(path.join(root, name, expected.path)).tensors, name).toMatchObject(expected.tensors);
  }
});

test.each(["paddle/file-protocol-2", "paddle/file-static", "paddle/splits", "hf/llama-gqa", "dcp/fsdp2-llama-adamw"])(
  "paddle.load reads %s as a file",
  async (name) => {
    const { source, tensors } = fixture(name);
    const output = path.join(scratch(), "model.pdparams");
    await convert(source, output, { allow: ["untransposed"] });
    expect((await paddle.call("load_file", { path: output })).tensors).toEqual(tensors);
  },
);

test("objects among the tensors come back", async () => {
  const { source } = fixture("paddle/file-nested");
  const output = path.join(scratch(), "state.pdparams");
  await convert(source, output);
  expect(await paddle.call("load_file", { path: output })).toEqual(await paddle.call("load_file", { path: source }));
});

test.each([
  ["paddle/splits", 3],
  ["paddle/splits", 1],
  ["paddle/flattened", 2],
  ["paddle/nested", 2],
  ["paddle/file-protocol-4", 4],
  ["hf/gpt2-tied", 2],
])("load_state_dict reads %s, cut for %i ranks", async (name, ranks) => {
  const { source, tensors } = fixture(name);
  const output = path.join(scratch(), "checkpoint");
  await convert(source, output, { to: "paddle", ranks, allow: ["untransposed"] });
  expect((await paddle.call("load_folder", { path: output, tensors })).tensors).toEqual(tensors);
});

test("each rank of a job finds its rows in its own file", async () => {
  const folder = scratch();
  await paddle.call("train", { steps: 1, save: `${folder}/model` });
  await convert(`${folder}/model.pdparams`, `${folder}/checkpoint`, {
    to: "paddle",
    ranks: 2,
    allow: ["untransposed"],
  });
  await expect(
    paddle.call("load_rows", { path: `${folder}/checkpoint`, source: `${folder}/model.pdparams`, ranks: 2 }),
  ).resolves.toBeNull();
});

test("training resumes with the same losses after a trip through DCP", async () => {
  const folder = scratch();
  const uninterrupted = await paddle.call("train", { steps: 5 });
  await paddle.call("train", { steps: 2, save: `${folder}/saved` });
  for (const ending of ["pdparams", "pdopt"]) {
    await convert(`${folder}/saved.${ending}`, `${folder}/${ending}`, { to: "dcp", ranks: 3, allow: ["untransposed"] });
    await convert(`${folder}/${ending}`, `${folder}/back.${ending}`, { allow: ["untransposed"] });
  }
  expect(await paddle.call("train", { steps: 3, load: `${folder}/back` })).toEqual(uninterrupted.slice(2));
});

test("a Linear layer of torch gives the same outputs in Paddle, once a rule transposes it", async () => {
  const folder = scratch();
  const source = await saveTorch(`${folder}/linear.pt`, { weight: counting([2, 2]), bias: counting([2], 10) });
  await convert(source, `${folder}/linear.pdparams`, { rules: [{ transpose: "weight" }] });
  // torch computes x · Wᵀ + b.
  expect(await paddle.call("apply_linear", { path: `${folder}/linear.pdparams`, inputs: [1, 100] })).toEqual([
    110, 313,
  ]);
});
