import fs from "node:fs";
import { expect, test } from "vitest";
import { float, tuple } from "../../src/encodings/pickle/values.ts";
import { convert, diff } from "../../src/index.ts";
import {
  along,
  counting,
  python,
  refusal,
  saveDcp,
  saveSafetensors,
  saveTorch,
  tensorOf,
} from "../support/checkpoints.ts";
import { copyOfFixture, fixture, fixtureNames } from "../support/fixtures.ts";
import { findElement, flipElement, floats, inScratch } from "./support.ts";

const EQUAL = { equal: true, onlyInA: [], onlyInB: [], differences: [], findings: [] };

async function converted(source, name, options = {}) {
  const destination = inScratch(name);
  await convert(source, destination, { sync: false, ...options });
  return destination;
}

test.each([
  "dcp/all-dtypes",
  "dcp/objects",
  "dcp/strided-items",
  "torch-save/python-objects",
  "torch-save/lightning",
  "torch-save/unknown-class",
  "megatron/torch-dp2",
  "deepspeed/zero3_fp32_dp3",
])("%s equals its conversions", async (name) => {
  const { source } = fixture(name);
  expect(await diff(source, await converted(source, "a.pt"))).toMatchObject(EQUAL);
  expect(await diff(await converted(source, "dcp", { to: "dcp", ranks: 3 }), source)).toMatchObject(EQUAL);
});

test("names, shapes, values, dtypes and objects that differ are listed, worst first", async () => {
  const changed = (index, value) =>
    tensorOf(
      Float32Array.from({ length: 12 }, (_, at) => (at === index ? value : at + 1)),
      [3, 4],
    );
  const a = await saveTorch(inScratch("a.pt"), {
    small: changed(0, 1.5),
    large: changed(9, 14),
    nan: floats(Number.NaN, 1),
    same: floats(Number.NaN, 0),
    typed: floats(1, 2),
    shaped: counting([2, 3]),
    mine: floats(1),
    state: { step: 1, lr: float(1), betas: tuple(0.9, 0.99), inner: tuple(floats(1), python({ k: "x" })) },
  });
  const state = {
    small: counting([3, 4], 1),
    large: counting([3, 4], 1),
    nan: floats(1, 1),
    same: floats(Number.NaN, -0),
    typed: tensorOf(Int32Array.of(1, 2), [2], "int32"),
    shaped: counting([3, 2]),
    yours: 1,
    state: { step: 2, lr: 1, betas: [0.9, 0.95], inner: tuple(floats(1), python({ k: "x" })) },
  };
  const result = await diff(a, await saveDcp(inScratch("b"), state, along(1, 2)));
  expect(result).toMatchObject({ equal: false, onlyInA: ["mine"], onlyInB: ["yours"] });
  expect(result.differences).toMatchObject([
    { name: "shaped", kind: "shape", a: "[2, 3]", b: "[3, 2]" },
    { name: "nan", absolute: { value: Infinity, at: [0] } },
    { name: "large", count: 1, total: 12, absolute: { value: 4, at: [2, 1] }, relative: { value: 0.4, at: [2, 1] } },
    { name: "small", absolute: { value: 0.5, at: [0, 0] } },
    { name: "typed", kind: "dtype", a: "float32", b: "int32" },
    { name: "state.step", kind: "object", a: "1", b: "2" },
    { name: "state.betas.1", kind: "object", a: "0.99", b: "0.95" },
  ]);
});

test("a tolerance admits rounding and a change of dtype, and patterns choose names", async () => {
  const a = await saveSafetensors(inScratch("a.safetensors"), { w: floats(1.001, 100.1), exact: floats(2) });
  const b = await converted(a, "b.safetensors", { dtype: "bfloat16" });
  const names = async (options) => (await diff(a, b, options)).differences.map(({ name, kind }) => `${name} ${kind}`);
  expect(await names({})).toEqual(["w values", "w dtype", "exact dtype"]);
  expect(await names({ atol: 0.01 })).toEqual(["w values"]);
  expect(await names({ rtol: 2 ** -8 })).toEqual([]);
  expect(await names({ include: ["ex*"] })).toEqual(["exact dtype"]);
  await refusal(diff(a, b, { include: ["nothing"] }));
  await refusal(diff(a, b, { atol: -1 }));
});

test("two steps of a run differ, and one state at two layouts does not", async () => {
  const { source } = fixture("run-dir/two-iterations");
  const [older] = fs.readdirSync(source);
  expect((await diff(`${source}/${older}`, source)).differences.length).toBeGreaterThan(10);
  expect(await diff(`${source}/${older}`, source, { iteration: Number(older.slice(5)) })).toMatchObject(EQUAL);
  const [two, three] = ["megatron/torch-dp2", "megatron/torch-dp3-same-state"].map((name) => fixture(name).source);
  expect(await diff(two, three, { include: ["decoder.*", "optimizer.state.*"] })).toMatchObject(EQUAL);
});

test.each(fixtureNames("megatron/hf-pair"))("the weights of %s equal those of its Hugging Face twin", async (name) => {
  const { source, folder } = fixture(name);
  expect(await diff(source, `${folder}/hf`, { weightsOnly: true })).toMatchObject(EQUAL);
});

test.each(fixtureNames("dcp/").filter((name) => fixture(name).sameWeightsAs))(
  "the weights of %s equal those that transformers saved",
  async (name) => {
    const { source, sameWeightsAs } = fixture(name);
    const result = await diff(source, fixture(sameWeightsAs).source, { weightsOnly: true });
    expect(result).toMatchObject(EQUAL);
    expect(result.compared).toBe(Object.keys(fixture(sameWeightsAs).tensors).length);
  },
);

test("one changed weight of an export is found through the mapping", async () => {
  const source = copyOfFixture("megatron/hf-pair-llama");
  const exported = await converted(source, "hf", { to: "hf" });
  const { tensor: name } = await flipElement(exported, "model.layers.1.self_attn.k_proj.weight");
  const { differences } = await diff(source, exported, { weightsOnly: true, check: false });
  expect(differences).toMatchObject([{ name, count: 1, absolute: { at: [0, 0] } }]);
});

test("damage on either side is a result, and the rest is still compared", async () => {
  const { source } = fixture("dcp/fsdp2-llama-adamw");
  const copy = copyOfFixture("dcp/fsdp2-llama-adamw");
  const { tensor, file } = await flipElement(copy);
  expect(await diff(source, copy)).toMatchObject({
    differences: [{ name: tensor }],
    findings: [{ kind: "checksum", file }],
  });
  fs.truncateSync(file, (await findElement(copy)).position);
  const cut = await diff(copy, source);
  expect(cut.equal).toBe(false);
  expect(cut.findings).toContainEqual(expect.objectContaining({ kind: "unreadable", tensor, file }));
  fs.rmSync(`${copy}/.metadata`);
  expect(await diff(source, copy)).toMatchObject({ equal: false, compared: 0, findings: [{ kind: "unreadable" }] });
  await refusal(diff(source, `${copy}/nowhere`));
});
