// What a conversion could lose with no tensor's values being wrong: keys, containers, separate storages, ranks.

import fs from "node:fs";
import { describe, expect, test } from "vitest";
import { tuple } from "../../src/encodings/pickle/values.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { convert, open } from "../../src/index.ts";
import { assertAccountedFor } from "../../src/operations/account.ts";
import { entryAt } from "../../src/state/entry.ts";
import { Report } from "../../src/state/report.ts";
import { repr } from "../../src/state/repr.ts";
import { flatten } from "../../src/state/tree.ts";
import { locate } from "../../src/storage/locate.ts";
import { split } from "../../src/tensor/compose.ts";
import { piecesIn } from "../../src/tensor/tensor.ts";
import { assertNothingLost } from "../../src/transforms/lost.ts";
import { fresh } from "../peft/support.ts";
import { counting, python, refusal, saveDcp, saveSafetensors, saveTorch } from "../support/checkpoints.ts";
import { copyOfFixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

async function asTorch(source, options = {}) {
  const output = fresh("out.pt");
  await convert(source, output, { sync: false, ...options });
  return readTorchFile(await (await locate(output)).open(), {});
}

describe("through DCP", () => {
  async function asDcp(state) {
    const output = fresh();
    await convert(await saveTorch(fresh("in.pt"), state), output, { to: "dcp", ranks: 2, sync: false });
    return output;
  }

  test("keys that are not strings come back as they were", async () => {
    const state = {
      milestones: new Map<unknown, unknown>([
        [30, 1],
        ["80", 2],
        [null, 3],
      ]),
      w: counting([2]),
    };
    expect(repr(await asTorch(await asDcp(state)))).toBe(repr(python(state)));
  });

  test("an optimizer that torch saved by number has numbers for keys", async () => {
    const saved = await saveDcp(scratch(), {
      opt: { state: { 0: { m: counting([2]) } }, param_groups: [{ params: [0] }] },
    });
    expect(repr(await asTorch(saved))).toContain("'state': {0: ");
  });

  test("a tuple, and a list of tuples, is one object, as torch's loader asks for it", async () => {
    const state = {
      hidden: tuple(counting([2]), counting([3])),
      pairs: [tuple(counting([2]))],
      list: [counting([1]), tuple(counting([2]))],
    };
    const output = await asDcp(state);
    expect([...(await open(output)).tensors.keys()]).toEqual(["list.0"]);
    expect(repr(await asTorch(output))).toBe(repr(python(state)));
  });
});

test("the parts of a split weight each have a step of their own in a torch file", async () => {
  const optimizer = { state: { qkv: { step: counting([]), exp_avg: counting([3, 2]) } }, param_groups: [{ lr: 1 }] };
  const source = await saveTorch(fresh("in.pt"), { model: { qkv: counting([3, 2]) }, optimizer });
  const entries = flatten(await asTorch(source, { rules: [{ split: "qkv", to: ["q", "k", "v"] }] }));
  const steps = entries.filter(({ name }) => name.endsWith(".step"));
  expect(new Set(steps.flatMap(({ value }) => piecesIn(value as never).map(({ source }) => source))).size).toBe(3);
});

test("a tensor is not accounted for by its neighbour in a flat buffer", () => {
  const [a, b] = split(counting([8]), 0, [4, 4]).map((tensor, index) => entryAt(["ab"[index]], tensor));
  const holding = (...entries) => ({ format: "torch", origin: "in", entries, sideFiles: new Map() });
  const plan = planFiles([{ name: "out", segments: [{ name: "a", tensor: a.value as never }] }]);
  const report = new Report();
  expect(() => assertAccountedFor(holding(a, b), plan, report)).toThrow(/"b".*no place/);
  expect(() => assertNothingLost(holding(a, b), holding(a), report)).toThrow(/"b".*would lose/);
  report.omit({ ...b, name: "renamed" }, "dropped by a rule");
  expect(() => assertNothingLost(holding(a, b), holding(a), report)).not.toThrow();
});

describe("HuggingFaceStorageWriter's shards", () => {
  const dryRun = (source, options = {}) => convert(source, fresh("out.safetensors"), { dryRun: true, ...options });
  const NAME = "model.embed_tokens.weight";
  const save = (file, rank) =>
    saveSafetensors(
      file,
      { [NAME]: counting([2, 4]) },
      { DCP_SHARDING_INFO: JSON.stringify({ [NAME]: { saved_offsets: [2 * rank, 0] } }) },
    );

  test("do not pose as tensors when one file is given, unless one process saved it", async () => {
    for (const [name, rank] of [
      ["shard-00001-model-00001-of-00001", 0],
      ["renamed", 1],
    ])
      expect((await refusal(dryRun(await save(fresh(`${name}.safetensors`), rank)))).reason).toMatch(
        /one rank's shards/,
      );
    expect((await dryRun(await save(fresh("model.safetensors"), 0))).warnings).toEqual([]);
  });

  test.each([
    [/^shard-00003/, /nothing shows that rank 1 was the last/],
    [/^shard-00003-model-00002/, /missing \(shard-00003-model-00002/],
  ])("are refused without %s", async (removed, reason) => {
    const folder = copyOfFixture("dcp/hf-writer-sharded");
    expect((await dryRun(folder)).warnings).toEqual([]);
    for (const name of fs.readdirSync(folder)) if (removed.test(name)) fs.rmSync(`${folder}/${name}`);
    expect((await refusal(dryRun(folder))).reason).toMatch(reason);
  });

  test("of equal size are held to the config, or to the number of ranks given", async () => {
    const folder = scratch();
    for (const rank of [0, 1]) await save(`${folder}/shard-0000${rank + 1}-model-00001-of-00001.safetensors`, rank);
    expect((await refusal(dryRun(folder))).hint).toContain("sourceRanks: 2");
    expect((await refusal(dryRun(folder, { sourceRanks: 3 }))).reason).toMatch(/2 ranks, not of 3/);
    await dryRun(folder, { sourceRanks: 2 });
    fs.writeFileSync(`${folder}/config.json`, '{"vocab_size": 6, "hidden_size": 4}');
    expect((await refusal(dryRun(folder))).reason).toMatch(/\[4, 4\] and the config \[6, 4\]/);
    fs.writeFileSync(`${folder}/config.json`, '{"vocab_size": 4, "hidden_size": 4}');
    await dryRun(folder);
  });
});
