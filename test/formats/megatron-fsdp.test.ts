import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { instance, PyGlobal } from "../../src/encodings/pickle/values.ts";
import { convert, open, verify } from "../../src/index.ts";
import { counting, refusal, saveDcp } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensors, fixture, pick } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const NAME = "megatron-fsdp/dp2";
const { source, tensors } = fixture(NAME);
const MLP = "module.decoder.layers.0.mlp";

async function converted(from, options) {
  const output = path.join(scratch(), "out");
  await convert(from, output, { sync: false, ...options });
  return output;
}

async function saved(args, state) {
  const folder = scratch();
  const namespace = instance(new PyGlobal("argparse", "Namespace"), { ckpt_format: "fsdp_dtensor", ...args });
  await saveDcp(folder, { args: namespace, checkpoint_version: 3, ...state });
  return folder;
}

test("it goes to Megatron's own format with its optimizer, and to the same Hugging Face model from both", async () => {
  const output = await converted(source, { to: "megatron", tp: 2 });
  const isUnpadded = (name) => !/embedding|output_layer/.test(name);
  expectTensors(pick(await describeTensors(output), isUnpadded), pick(tensors, isUnpadded));
  expect((await open(output)).objects.get("args")).toMatchObject({ use_megatron_fsdp: false });
  const [direct, indirect] = [await converted(source, { to: "hf" }), await converted(output, { to: "hf" })];
  expectTensors(await describeTensors(direct), await describeTensors(indirect));
});

test("cast to bfloat16, it keeps its float32 masters", async () => {
  const found = await describeTensors(await converted(source, { to: "megatron", dtype: "bfloat16" }));
  const name = "decoder.layers.0.mlp.linear_fc1.weight";
  expect([found[name].dtype, found[`optimizer.state.${name}.param`]]).toEqual(["bfloat16", tensors[name]]);
});

test("grouped experts get their gate and up rows joined", async () => {
  const halves = ["w", "v"].map((half, at) => [`${MLP}.experts.linear_fc1.weight3_${half}`, counting([1, 2], 2 * at)]);
  const checkpoint = await open(await saved({}, { model: Object.fromEntries(halves) }));
  const { data } = await checkpoint.tensors
    .get("decoder.layers.0.mlp.experts.local_experts.3.linear_fc1.weight")
    .read();
  expect([...data]).toEqual([0, 1, 2, 3]);
});

test.each([
  [{ tensor_model_parallel_size: 2 }, /interleaved/],
  [{ pipeline_model_parallel_size: 2, num_layers: 2 }, /pipeline stages/],
])("what is not stored whole under %o is refused", async (args, reason) => {
  const model = { [`${MLP}.linear_fc1.weight`]: counting([4, 3]), [`${MLP}.linear_fc2.weight`]: counting([3, 2]) };
  expect((await refusal(open(await saved(args, { model })))).reason).toMatch(reason);
});

test.each([
  ["missing", (file) => fs.rmSync(file), /rank 1 is missing/],
  ["cut short", (file) => fs.truncateSync(file, 9000), /truncated/],
])("a rank's file that is %s is damage", async (_, harm, reason) => {
  const run = copyOfFixture(NAME);
  harm(path.join(run, "iter_0000002/__1_0.distcp"));
  expect((await verify(run)).findings[0].reason).toMatch(reason);
  expect((await refusal(converted(run, { to: "hf" }))).reason).toMatch(reason);
});

test("parameters at different steps are mixed", async () => {
  const model = { "module.a": counting([2]), "module.b": counting([2]) };
  const optimizer = { param_to_group_meta: { "module.a": { step: 2 }, "module.b": { step: 4 } } };
  expect((await refusal(open(await saved({}, { model, optimizer })))).reason).toMatch(/mixed steps/);
});
