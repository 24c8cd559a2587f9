import { expect, test } from "vitest";
import { dict, tuple } from "../../src/encodings/pickle/values.ts";
import { entryAt } from "../../src/state/entry.ts";
import { parametersOf, readOptimizerSettings } from "../../src/state/optimizer.ts";
import { Report } from "../../src/state/report.ts";
import { resumable } from "../../src/state/resumable.ts";
import { withRoles } from "../../src/state/roles.ts";
import { readScalars, scalarTensor } from "../../src/state/scalars.ts";
import { flatten } from "../../src/state/tree.ts";
import { symbolic } from "../../src/tensor/tensor.ts";

const snapshotOf = (entries) => ({ format: "test", origin: "test", entries, sideFiles: new Map() });
const nested = (state) => snapshotOf(withRoles(flatten(dict(state))));
const matrix = (dtype: "float32" | "bfloat16" = "float32") => symbolic("matrix", dtype, [2, 3]);
const adam = (step) => dict({ step: scalarTensor(step), exp_avg: matrix(), exp_avg_sq: matrix() });

test("settings come from torch's param_groups, and a step that parameters share", async () => {
  const optimizer = (step) =>
    dict({
      state: dict({ a: adam(7), b: adam(step) }),
      param_groups: [dict({ lr: 0.1, params: ["b"] }), dict({ lr: 0.2, params: ["a"] })],
    });
  expect(await readOptimizerSettings(nested({ optimizer: optimizer(7) }))).toEqual({
    step: 7,
    groups: [
      { parameters: ["b"], options: dict({ lr: 0.1 }) },
      { parameters: ["a"], options: dict({ lr: 0.2 }) },
    ],
  });
  expect((await readOptimizerSettings(nested({ optimizer: optimizer(8) }))).step).toBeUndefined();
});

test("options that were flattened to each parameter form groups again", async () => {
  const optimizer = dict({ "param_groups.a.x.lr": 0.1, "param_groups.b.lr": 0.2, "param_groups.c.lr": 0.1 });
  const { groups } = await readOptimizerSettings(nested({ optimizer }));
  expect(groups.map(({ parameters }) => parameters)).toEqual([["a.x", "c"], ["b"]]);
});

test("state that is kept by index is not matched to weights by guess", () => {
  const optimizer = dict({ state: new Map([[0, adam(1)]]), param_groups: [dict({ params: [0] })] });
  expect(() => parametersOf(nested({ model: dict({ a: matrix() }), optimizer }))).toThrow(/"0", which names no weight/);
});

test("a resumable snapshot has masters as weights, one state for a tie, and every option of AdamW", async () => {
  const [rounded, master] = [matrix("bfloat16"), matrix()];
  const state = (key, value) => entryAt(["adam", key], value, { kind: "optimizer", parameter: "embed", state: key });
  const source = snapshotOf([
    ...["embed", "head"].map((parameter) => entryAt([parameter], rounded, { kind: "weight", parameter })),
    state("param", master),
    state("exp_avg", matrix()),
    state("exp_avg_sq", matrix()),
    entryAt(["iteration"], 5, { kind: "other" }),
  ]);
  const groups = [{ parameters: ["embed", "head"], options: dict({ betas: tuple(0.9, 0.95) }) }];
  const { entries } = resumable(source, { step: 5, groups }, new Report());
  const found = Object.fromEntries(entries.map(({ name, value }) => [name, value]));
  expect(found["model.embed"]).toBe(master);
  expect(found["model.head"]).toBe(master);
  expect(
    Object.keys(found)
      .filter((name) => name.startsWith("optimizer.state."))
      .sort(),
  ).toEqual(["exp_avg", "exp_avg_sq", "step"].map((key) => `optimizer.state.embed.${key}`));
  expect(await readScalars([found["optimizer.state.embed.step"]], "step")).toEqual([5]);
  expect(found).toMatchObject({
    "optimizer.param_groups.0.params": ["embed"],
    "optimizer.param_groups.0.amsgrad": false,
    "optimizer.param_groups.0.decoupled_weight_decay": true,
    iteration: 5,
  });
  expect(() => resumable(source, { groups }, new Report())).toThrow(/step/);
});
