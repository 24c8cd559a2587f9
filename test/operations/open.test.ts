import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { instance, PyGlobal, tuple } from "../../src/encodings/pickle/values.ts";
import { open } from "../../src/index.ts";
import { along, counting, refusal, saveDcp } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const STATE = {
  model: { "layer.weight": counting([4, 3]), bias: counting([2], 7) },
  args: instance(new PyGlobal("argparse", "Namespace"), { betas: tuple(0.9, 0.95) }),
  thing: instance(new PyGlobal("my", "Thing"), { size: 3 }),
};
const opened = async () => open(await saveDcp(scratch(), STATE, along(1, 2)));

test.each([
  [[1], [3], [3, 4, 5]],
  [[-1, -1], [], [11]],
  [[[1, 3], 0], [2], [3, 6]],
  [
    [[-1], [undefined, 2]],
    [1, 2],
    [9, 10],
  ],
  [[[3, 99]], [1, 3], [9, 10, 11]],
  [[[3, 1]], [0, 3], []],
])("slices %j as Python does", async (ranges, shape, values) => {
  const part = (await opened()).tensor("model.layer.weight").slice(...ranges);
  expect(await part.read()).toEqual({ dtype: "float32", shape, data: Float32Array.from(values) });
  expect((await part.cast("float64").read()).data).toEqual(Float64Array.from(values));
});

test.each([[[4]], [[-5]], [[0, 0, 0]], [[0.5]], [[[0, Number.NaN]]]])("refuses the slice %j", async (ranges) => {
  const tensor = (await opened()).tensor("model.layer.weight");
  expect(() => tensor.slice(...ranges)).toThrow(/"model.layer.weight": .*shape \[4, 3\]/);
});

test("get follows a dotted path into groups and objects", async () => {
  const checkpoint = await opened();
  expect(checkpoint.get("args.betas.1")).toBe(0.95);
  expect(checkpoint.get("thing")).toEqual({ __class__: "my.Thing", size: 3 });
  expect(checkpoint.get("model")["layer.weight"]).toMatchObject({ name: "model.layer.weight", byteLength: 48 });
});

test.each([
  ["model.layer.wieght", '"model.layer" has no "wieght". It has weight'],
  ["modle.bias", 'the checkpoint has no "modle". It has model, args, thing'],
  ["args.betas.2", '"args.betas" has no "2". It has 0, 1'],
  ["args", "it is not a tensor"],
])("the error for %s names the part that failed", async (name, message) => {
  const checkpoint = await opened();
  expect(() => checkpoint.tensor(name)).toThrow(message);
});

test("readAll gives the nested state, and reports progress", async () => {
  const reports = [];
  const state = await (await opened()).readAll({ onProgress: (report) => reports.push(report) });
  expect(state).toMatchObject({ model: { bias: { data: Float32Array.of(7, 8) } }, args: { betas: [0.9, 0.95] } });
  expect([...state.model["layer.weight"].data]).toEqual([...new Array(12).keys()]);
  expect(reports.at(-1)).toEqual({ bytesDone: 56, bytesTotal: 56 });
});

test("every call that waits takes a signal", async () => {
  const [checkpoint, reason] = [await opened(), new Error("enough")];
  const options = { signal: AbortSignal.abort(reason) };
  await expect(open(checkpoint.path, options)).rejects.toBe(reason);
  await expect(checkpoint.readAll(options)).rejects.toBe(reason);
  await expect(checkpoint.tensor("model.bias").read(options)).rejects.toBe(reason);
});

test("a run folder opens at its tracker's step, or at the one asked for", async () => {
  const { source, folder } = fixture("run-dir/two-iterations");
  expect(await open(source)).toMatchObject({ iteration: 10, path: path.join(source, "iter_0000010") });
  expect(await describeTensors(source, { iteration: 5 })).toEqual(
    readJson(`${folder}/expected-iter_0000005.json`).tensors,
  );
  expect((await refusal(open(source, { iteration: 6 }))).message).toMatch(/no iteration 6.*iter_0000010/);
});

test("a tracker is read as Python reads an integer", async () => {
  const run = copyOfFixture("run-dir/two-iterations");
  const withTracker = (text) => {
    fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), text);
    return open(run);
  };
  for (const text of ["005", " +5\r\n", "0_5"]) expect((await withTracker(text)).iteration).toBe(5);
  for (const text of ["", "5.0", "Release"]) expect((await refusal(withTracker(text))).code).toBe("damaged");
});
