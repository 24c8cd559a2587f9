import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { convert, verify } from "../../src/index.ts";
import { cast } from "../../src/tensor/tensor.ts";
import {
  along,
  counting,
  flipBit,
  refusal,
  saveDcp,
  saveSafetensors,
  saveTorch,
  tensorOf,
  writeFiles,
  zeros,
} from "../support/checkpoints.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { seeded } from "../support/random.ts";
import { chunk, convertRefusal, flipElement, floats, inScratch, kindsFound, saveAdam, setTimes } from "./support.ts";

const stepsOf = (run) =>
  fs
    .readdirSync(run)
    .filter((name) => name.startsWith("iter_"))
    .map((name) => path.join(run, name));

test("every damaged tensor is reported, not only the first", async () => {
  const source = copyOfFixture("dcp/fsdp2-llama-adamw");
  const names = ["model.model.norm.weight", "optimizer.state.model.norm.weight.exp_avg"];
  for (const name of names) await flipElement(source, name);
  expect((await verify(source)).findings.map(({ tensor }) => tensor)).toEqual(names);
});

test("each gap is named by its region", async () => {
  const rows = (start) => ({ offset: [start, 0], size: [2, 3] });
  const source = await saveDcp(inScratch("dcp"), { w: counting([8, 3]) }, () => [rows(0), rows(4)]);
  expect((await verify(source)).findings).toMatchObject(
    [2, 6].map((start) => ({ kind: "coverage", tensor: "w", region: rows(start) })),
  );
});

test("what is no checkpoint is an error, and a checkpoint that does not open is damage", async () => {
  const text = inScratch("notes.txt");
  fs.writeFileSync(text, "nothing to see here");
  for (const source of [text, path.dirname(text), `${text}.gone`]) await refusal(verify(source));
  await refusal(verify(fixture("run-dir/two-iterations").source, { iteration: 999 }));

  for (const [file, at] of [
    [copyOfFixture("torch-save/views"), 0],
    [await saveSafetensors(inScratch("a.safetensors"), { w: floats(1) }), 8],
  ]) {
    flipBit(file, at);
    expect(await kindsFound(file)).toEqual(["unreadable"]);
  }
  const folder = copyOfFixture("dcp/threads");
  fs.truncateSync(path.join(folder, ".metadata"), 100);
  expect(await kindsFound(folder)).toEqual(["unreadable"]);
  fs.rmSync(path.join(folder, ".metadata"));
  expect(await kindsFound(folder)).toEqual(["unreadable"]);
});

describe("mixed steps", () => {
  test("a save over an old step that one rank finished is found, whatever the file times", async () => {
    const [older, newer] = stepsOf(copyOfFixture("run-dir/two-iterations"));
    for (const name of fs.readdirSync(newer).filter((each) => each.startsWith("__1_"))) {
      fs.copyFileSync(path.join(newer, name), path.join(older, name));
    }
    setTimes(older, 10);
    expect(await kindsFound(older)).toEqual(["mixed-steps"]);
    for (const to of ["torch", "hf"]) expect((await convertRefusal(older, { to })).message).toContain("mixed steps");
    await convert(older, inScratch("a.pt"), { check: false, sync: false });
  });

  test.each([
    ["a parameter that was unfrozen late", [9, 9, 9, 2, 9, 9, 9, 9, 9, 9, 9, 9]],
    ["two optimizers", [9, 9, 9, 9, 9, 9, 3, 3, 3, 3, 3, 3]],
    ["experts that each have a count of their own", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]],
    ["two parameters", [9, 2]],
  ])("%s is sound, also with data files newer than the index", async (_, steps) => {
    const source = await saveAdam(inScratch("dcp"), steps);
    setTimes(source, 100, (name) => name === ".metadata");
    expect(await verify(source)).toMatchObject({ findings: [], warnings: [expect.stringContaining("step counts")] });
  });

  test("a mix shows through counts that differ for good reasons", async () => {
    const steps = Array.from({ length: 16 }, (_, index) => (index < 4 ? 20 : 50) + (index % 2) * 5);
    expect(await kindsFound(await saveAdam(inScratch("dcp"), steps))).toEqual(["mixed-steps"]);
  });

  test("a few counts are proof only together with the file times", async () => {
    const source = await saveAdam(inScratch("dcp"), [1, 2, 1, 2]);
    setTimes(source, 100);
    expect(await kindsFound(source)).toEqual([]);
    setTimes(source, 0, (name) => name.startsWith("__1"));
    expect(await kindsFound(source)).toEqual(["mixed-steps"]);
  });

  test("one rank's extra state from another step is found", async () => {
    const [older, newer] = stepsOf(copyOfFixture("run-dir/two-iterations"));
    const name = "extra_state/extra_state_rank_1.pt";
    fs.copyFileSync(path.join(newer, name), path.join(older, name));
    expect((await verify(older)).findings).toMatchObject([{ kind: "mixed-steps", tensor: "iteration" }]);
    expect((await convertRefusal(older)).message).toContain("mixed steps");
  });

  test.each(["__0_", "__0_2.", "__1_5."])("%s* copied from another step is found, in the copy alone", async (start) => {
    for (const direction of [1, -1]) {
      const run = copyOfFixture("run-dir/two-iterations");
      setTimes(run, 1);
      const [from, to] = stepsOf(run).sort((a, b) => direction * a.localeCompare(b));
      for (const name of fs.readdirSync(from).filter((each) => each.startsWith(start)))
        fs.copyFileSync(path.join(from, name), path.join(to, name));
      expect((await verify(to)).findings[0]).toMatchObject({
        kind: "mixed-steps",
        file: expect.stringContaining(start),
      });
      expect((await convertRefusal(to)).message).toContain("mixed steps");
      expect(await kindsFound(from)).toEqual([]);
    }
  });

  test("a run is sound in whatever order its files were copied", async () => {
    const [run, random] = [copyOfFixture("run-dir/two-iterations"), seeded(1)];
    for (let round = 0; round < 3; round++) {
      for (const name of fs.readdirSync(run, { recursive: true, encoding: "utf8" }))
        fs.utimesSync(path.join(run, name), 0, random.int(1, 1000));
      for (const step of stepsOf(run)) expect(await kindsFound(step)).toEqual([]);
    }
  });

  test("moments that stay zero on one rank are sound", async () => {
    const run = inScratch("run");
    for (const step of [1, 2]) {
      const state = { model: { w: floats(step, 0) }, optimizer: { state: { w: { exp_avg: floats(step, 0) } } } };
      setTimes(await saveDcp(path.join(run, `iter_000000${step}`), state, along(0, 2)), 10 - step);
    }
    expect(await verify(stepsOf(run)[1])).toMatchObject({ findings: [], warnings: [] });
  });

  test("a rank with no step count is named as unchecked, and its newer files as odd", async () => {
    const [older] = stepsOf(copyOfFixture("run-dir/two-iterations"));
    setTimes(older, 100, (name) => !name.startsWith("__0_"));
    const { findings, warnings, unchecked } = await verify(older);
    expect(findings).toEqual([]);
    expect(warnings.join()).toMatch(/newer than the index \(__0_/);
    expect(unchecked.join()).toContain("no step count lies in __0_*.distcp");
  });

  test.each([
    ["a scheduler that steps by epochs", { last_epoch: 2, _last_lr: [0.5] }, []],
    ["a rate that was set by hand", { last_epoch: 9, _last_lr: [0.25] }, []],
    ["a scheduler from another step", { last_epoch: 2, _last_lr: [0.25] }, ["mixed-steps"]],
  ])("%s", async (_, scheduler, kinds) => {
    const state = { w: { step: tensorOf(Float32Array.of(9), []), exp_avg: counting([2]) } };
    const saved = { model: { w: counting([2]) }, optimizer: { state, param_groups: [{ lr: 0.5, params: ["w"] }] } };
    const source = await saveDcp(inScratch("dcp"), { ...saved, lr_scheduler: scheduler }, along(0, 2));
    expect(await kindsFound(source)).toEqual(kinds);
  });
});

describe("replicas", () => {
  /** A save without collectives, in which both ranks store the whole tensor. */
  function saveReplicas(name, tensors) {
    const shares = tensors.map((tensor, rank) => dcpDataFile(dataFileName(rank), [chunk(name, tensor)]));
    const indexes = shares.map(({ index }, rank) => ({ ...dcpIndexFile([index]), name: `__${rank}.metadata` }));
    return writeFiles(inScratch("dcp"), [...shares.map(({ file }) => file), ...indexes]);
  }

  test.each([4, 100_000])("of a weight of %d elements must agree", async (length) => {
    expect(await kindsFound(await saveReplicas("fc.weight", [counting([length]), counting([length])]))).toEqual([]);
    const source = await saveReplicas("fc.weight", [counting([length]), counting([length], 1)]);
    expect((await verify(source)).findings).toMatchObject([
      { kind: "replicas", tensor: "fc.weight", file: path.join(source, "__1_0.distcp") },
    ]);
    expect((await convertRefusal(source)).message).toContain("replicas differ");
  });

  test.each(["bn.running_mean", "rng_state"])("of %s may differ", async (name) => {
    const source = await saveReplicas(name, [floats(1), floats(2)]);
    expect(await verify(source)).toMatchObject({ findings: [], warnings: [expect.stringContaining(name)] });
  });

  test("without checksums are compared by value", async () => {
    const source = copyOfFixture("paddle/replicas");
    // Under a parameter's name, of the same length.
    for (const file of fs.readdirSync(source).map((name) => path.join(source, name)))
      fs.writeFileSync(file, fs.readFileSync(file, "latin1").replaceAll("replicated", "fc1.weight"), "latin1");
    expect(await kindsFound(source)).toEqual([]);
    await flipElement(source, "fc1.weight");
    expect((await verify(source)).findings).toMatchObject([{ kind: "replicas", tensor: "fc1.weight" }]);
    expect((await convertRefusal(source)).tensor).toBe("fc1.weight");
  });
});

test("a weight may be its master rounded either way, and no further off", async () => {
  const save = (weight) =>
    saveTorch(inScratch("a.pt"), {
      model: { w: cast(floats(1, weight), "bfloat16") },
      optimizer: { state: { w: { param: floats(1, 1.001), exp_avg: floats(0, 0) } } },
    });
  for (const weight of [1, 1 + 2 ** -7]) expect(await kindsFound(await save(weight))).toEqual([]);
  const source = await save(1.02);
  expect((await verify(source)).findings).toMatchObject([
    { kind: "masters", tensor: "model.w", region: { offset: [1] } },
  ]);
  expect((await convertRefusal(source)).message).toContain("master");
});

test("an adapter saved under ZeRO-3 has placeholders, and other empty tensors are sound", async () => {
  const names = ["A", "B"].map((side) => `base_model.model.q_proj.lora_${side}.weight`);
  const adapter = await saveSafetensors(
    inScratch("adapter_model.safetensors"),
    Object.fromEntries(names.map((name) => [name, zeros([0])])),
  );
  expect((await verify(path.dirname(adapter))).findings).toMatchObject(
    names.map((tensor) => ({ kind: "placeholder", tensor })),
  );
  expect((await convertRefusal(adapter)).message).toContain("placeholder");

  const empty = {
    "head.weight": zeros([0, 4]),
    "head.bias": zeros([0]),
    queue: zeros([0]),
    "fc._extra_state": zeros([0], "uint8"),
  };
  expect(await kindsFound(await saveSafetensors(inScratch("a.safetensors"), empty))).toEqual([]);
});

test("verify finds NaN and infinity, except where infinity is meant", async () => {
  const source = await saveTorch(inScratch("a.pt"), {
    model: {
      w: cast(tensorOf(Float32Array.of(0, 1, Number.NaN, Infinity), [2, 2]), "bfloat16"),
      "fc.bias": floats(-Infinity),
      "attn.bias": floats(0, -Infinity),
      causal_mask: floats(0, -Infinity),
      other_mask: floats(Number.NaN),
      distances: floats(0, Infinity),
    },
    best_loss: floats(Infinity),
    last_loss: floats(Number.NaN),
  });
  expect(await verify(source, { values: false })).toMatchObject({
    findings: [],
    unchecked: [expect.stringContaining("not searched")],
  });
  expect((await verify(source)).findings).toMatchObject([
    {
      kind: "non-finite",
      tensor: "model.w",
      file: source,
      region: { offset: [1, 0] },
      reason: expect.stringContaining("1 NaN and 1 infinite"),
    },
    { tensor: "model.fc.bias" },
    { tensor: "model.other_mask" },
  ]);
});

describe("a run folder", () => {
  const track = (run, text) => fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), text);

  test("is damaged when its tracker names an unfinished or a missing step, or nothing", async () => {
    const run = path.dirname(copyOfFixture("run-dir/tracker-ahead"));
    for (const text of ["8", "12", ""]) {
      track(run, text);
      expect(await kindsFound(run)).toContain("tracker");
    }
  });

  test("is sound with a newer step, whole or not", async () => {
    const whole = copyOfFixture("run-dir/two-iterations");
    for (const run of [whole, path.dirname(copyOfFixture("run-dir/tracker-ahead"))]) {
      track(run, stepsOf(run)[0].slice(-7));
      expect(await verify(run)).toMatchObject({ findings: [], path: stepsOf(run)[0] });
    }
  });

  test("needs each rank's extra state whole, unless it was cut for more ranks than saved it", async () => {
    const [step] = stepsOf(copyOfFixture("run-dir/two-iterations"));
    const wider = inScratch("wider");
    await convert(step, wider, { to: "dcp", ranks: 3, sync: false });
    expect(await kindsFound(wider)).toEqual([]);
    const file = path.join(step, "extra_state/extra_state_rank_1.pt");
    fs.truncateSync(file, 500);
    expect((await verify(step)).findings).toMatchObject([{ kind: "unreadable", file }]);
    fs.rmSync(file);
    expect((await verify(step)).findings).toMatchObject([{ kind: "unreadable", file }]);
  });
});
