// All that a model's folder holds besides its weights comes along, and is known as the model's afterwards.
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { convert, prune } from "../../src/index.ts";
import { withOlderKeys } from "../../src/transforms/portable-config.ts";
import { startHub } from "../hub/server.ts";
import { makeRun, stepAt } from "../runs/support.ts";
import { counting, refusal, saveSafetensors } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const PARTS = [
  "1_Pooling/config.json",
  "additional_chat_templates/tool_use.jinja",
  "config.json",
  "modules.json",
  "processor_config.json",
  "qformer_tokenizer/tokenizer.json",
  "tokenizer.json",
];

function write(folder, names, text = "{}") {
  for (const name of names) {
    fs.mkdirSync(path.dirname(`${folder}/${name}`), { recursive: true });
    fs.writeFileSync(`${folder}/${name}`, text);
  }
  return folder;
}

async function model(names, weights = "model.safetensors") {
  const folder = write(scratch(), names);
  await saveSafetensors(`${folder}/${weights}`, { w: counting([2, 2]), v: counting([2, 2]) });
  return folder;
}

async function exported(source, options = {}, output = scratch()) {
  const { files } = await convert(source, output, { to: "hf", sync: false, ...options });
  return files.map(({ name }) => name).sort();
}

test("subfolders come from the Hub, and an export that has them can be replaced", async () => {
  const [source, output] = [await model([...PARTS, "onnx/config.json"]), scratch()];
  const names = [...PARTS, "model.safetensors"].sort();
  const { publish } = await startHub();
  const published = [...names, "onnx/config.json"].map((name) => [name, fs.readFileSync(`${source}/${name}`)] as const);
  publish("org/model", new Map(published));
  expect(await exported("hf://org/model", {}, output)).toEqual(names);

  const plain = await model(["config.json"]);
  write(output, ["notes/config.json"]);
  expect((await refusal(exported(plain, { overwrite: true }, output))).message).toContain("notes/config.json");
  fs.rmSync(`${output}/notes`, { recursive: true });
  await exported(plain, { overwrite: true }, output);
  expect(fs.readdirSync(output)).toEqual(["config.json", "model.safetensors"]);
});

test("prune removes a model's subfolders, and spares those that only look like them", async () => {
  const run = await makeRun([1, 2, 3]);
  write(stepAt(run, 1), PARTS);
  write(stepAt(run, 2), ["1_baseline/config.json"]);
  await prune(run, { keep: 1 });
  expect([1, 2].map((step) => fs.existsSync(stepAt(run, step)))).toEqual([false, true]);
});

test("named templates go with the template that they were saved beside", async () => {
  const config = write(await model(PARTS), ["config.json"], '{"model_type": "toy"}');
  const named = "additional_chat_templates/tool_use.jinja";
  expect(await exported(await model([]), { config })).toContain(named);
  expect(await exported(await model(["chat_template.jinja"]), { config })).not.toContain(named);
});

test("a diffusers model keeps its file names, and a pipeline is not taken for one of its parts", async () => {
  const pipeline = await model(["model_index.json"], "unet/diffusion_pytorch_model.safetensors");
  write(pipeline, ["unet/config.json"], '{"_class_name": "UNet2DModel"}');
  expect(await exported(`${pipeline}/unet`, { maxShardSize: 16 })).toEqual([
    "config.json",
    "diffusion_pytorch_model-00001-of-00002.safetensors",
    "diffusion_pytorch_model-00002-of-00002.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
  ]);
  expect((await refusal(exported(pipeline))).message).toMatch(/diffusers pipeline, made of: unet/);
});

test("the weights are those that the config names, in the source and in the output", async () => {
  const [source, output] = [await model([]), scratch()];
  await saveSafetensors(`${source}/tuned.safetensors`, { tuned: counting([2]) });
  write(source, ["config.json"], '{"transformers_weights": "tuned.safetensors"}');
  await exported(source, {}, output);
  expect(Object.keys(await describeTensors(output))).toEqual(["tuned"]);
  expect(readJson(`${output}/config.json`).transformers_weights).toBe("model.safetensors");
});

test("a merged model has its base's licence, and not its model card", async () => {
  const base = write(`${path.dirname(copyOfFixture("hf/peft-lora"))}/base`, ["README.md", "LICENSE"]);
  const names = await exported(base, { mergeLora: fixture("hf/peft-lora").source, dtype: "float32" });
  expect(names.filter((name) => /^[A-Z]/.test(name))).toEqual(["LICENSE"]);
});

test("the file that the config names may be the only weights", async () => {
  const source = await model([], "tuned.safetensors");
  write(source, ["config.json"], '{"model_type": "toy", "transformers_weights": "tuned.safetensors"}');
  expect(await exported(source)).toEqual(["config.json", "model.safetensors"]);
});

test("a filled model does not get its base's model card", async () => {
  const base = write(await model(["README.md"]), ["config.json"], '{"model_type": "toy"}');
  const trained = `${scratch()}/trained.safetensors`;
  await saveSafetensors(trained, { w: counting([2, 2], 7) });
  expect(await exported(trained, { fillFrom: base })).toEqual(["config.json", "model.safetensors"]);
});

test("an adapter's run folder means its newest complete step", async () => {
  const [{ source }, run] = [fixture("hf/peft-lora"), scratch()];
  for (const step of [9, 10]) fs.cpSync(source, `${run}/checkpoint-${step}`, { recursive: true });
  fs.truncateSync(`${run}/checkpoint-10/adapter_model.safetensors`, 20);
  const options = { to: "hf", mergeLora: run, dtype: "float32", sync: false };
  const { warnings } = await convert(`${path.dirname(source)}/base`, scratch(), options);
  expect(warnings.join()).toContain("iteration 9 was taken, since 10 is not complete");
});

test("ModernBERT's scaling is spelled for transformers 4 if all layers share it, and is otherwise refused", async () => {
  const scaling = { rope_type: "linear", factor: 4 };
  const config = (sliding) =>
    JSON.stringify({
      model_type: "modernbert",
      rope_parameters: {
        full_attention: { ...scaling, rope_theta: 7 },
        sliding_attention: { ...sliding, rope_theta: 5 },
      },
    });
  expect(JSON.parse(withOlderKeys(config(scaling)))).toMatchObject({ rope_scaling: scaling, local_rope_theta: 5 });
  const source = write(await model([]), ["config.json"], config({ rope_type: "default" }));
  expect((await refusal(exported(source, { dtype: "bfloat16" }))).reason).toContain("differ in rope scaling");
});

const YARN = { rope_type: "yarn", factor: 4 };
test.each([
  ["qwen3", { ...YARN, rope_theta: 7 }, { rope_theta: 7, rope_scaling: YARN }],
  ["gpt_neox", { rope_theta: 7, partial_rotary_factor: 0.5 }, { rotary_emb_base: 7, rotary_pct: 0.5 }],
  [
    "gemma3_text",
    { full_attention: { ...YARN, rope_theta: 7 }, sliding_attention: { rope_theta: 5 } },
    { rope_theta: 7, rope_local_base_freq: 5, rope_scaling: YARN },
  ],
])("a nested %s config gains the rope keys of transformers 4", (model_type, rope_parameters, older) => {
  const text_config = { model_type, rope_parameters };
  const edited = withOlderKeys(`{"eps": 1.0, "text_config": ${JSON.stringify(text_config)}}`);
  expect(JSON.parse(edited).text_config).toEqual({ ...text_config, ...older });
  expect(edited).toContain('"eps": 1.0,');
});

test("other settings that transformers 4 would miss are spelled for it too", () => {
  const text_config = { model_type: "qwen3_vl_moe_text", num_local_experts: 4, rope_parameters: {} };
  const time_step_limit = [0, { __float__: "Infinity" }];
  expect(
    JSON.parse(withOlderKeys(JSON.stringify({ tie_word_embeddings: true, text_config, time_step_limit }))),
  ).toEqual({
    tie_word_embeddings: true,
    time_step_limit,
    text_config: { ...text_config, num_experts: 4, tie_word_embeddings: true },
  });
});

test("a missing expert is named as the checkpoint would have it", async () => {
  const source = fixture("hf/mixtral").source;
  const exclude = ["*.layers.0.*.experts.1.{w1,w3}.weight"];
  const { message } = await refusal(
    convert(source, path.join(scratch(), "out.pt"), { exclude, names: "transformers" }),
  );
  expect(message).toMatch(/experts\.1\.w1\.weight/);
  expect(message).not.toContain("#");
});
