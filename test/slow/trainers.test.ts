// Trainers that store no `args`, and pipelines with uneven stages.
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { objectionToLayout, suggestLayout } from "../../src/formats/megatron/pipeline.ts";
import { convert, open } from "../../src/index.ts";
import { modelOfConfig } from "../../src/models/config.ts";
import { shapesOf } from "../../src/models/translate.ts";
import { withYamlValues } from "../../src/storage/yaml.ts";
import { CONFIGS } from "../models/modern-configs.ts";
import { writeTensors } from "../models/support.ts";
import { describeTensors, expectTensors, expectTensorsAmong, FIXTURES, pick, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const saved = (...parts) => path.join(FIXTURES, "trainers", ...parts);
const published = (name) => readJson(saved(name, "expected-hf.json")).tensors;

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { sync: false, ...options });
  return output;
}

function modelFolder(config) {
  const folder = scratch();
  fs.writeFileSync(path.join(folder, "config.json"), JSON.stringify(config));
  const shapes = shapesOf(modelOfConfig(config, ""), "hf");
  writeTensors(
    path.join(folder, "model.safetensors"),
    Object.fromEntries([...shapes].map(([name, shape]) => [name, [shape]])),
  );
  return folder;
}

describe("torchtitan", () => {
  test.each(["0.3-llama", "0.4-deepseek_v3", "0.4-qwen3_moe"])(
    "%s exports as its own adapter does, and comes back from Megatron",
    async (name) => {
      const config = saved(`torchtitan-${name}`);
      const step = path.join(config, "step-2");
      expectTensors(
        await describeTensors(await converted(step, { to: "hf", config })),
        published(`torchtitan-${name}`),
      );
      const megatron = await converted(step, { to: "megatron", config, tp: 2 });
      const back = await converted(megatron, { to: "dcp", config, names: `torchtitan-${name.slice(0, 3)}` });
      expect(await describeTensors(back)).toEqual(await describeTensors(step));
      const wanted = [...(await open(step)).objects.keys()].filter((key) => !key.startsWith("dataloader"));
      expect([...(await open(back)).objects.keys()]).toEqual(expect.arrayContaining(wanted));
    },
  );

  test.each(["0.2", "0.3", "0.4"])("%s holds multi-token prediction apart", async (release) => {
    const config = modelFolder(CONFIGS.deepseek_v3);
    const step = await converted(config, { to: "dcp", names: `torchtitan-${release}` });
    expect(await describeTensors(step)).toHaveProperty(["mtp_layers.0.mtp_norm.weight"]);
    expectTensorsAmong(await describeTensors(await converted(step, { to: "hf" })), await describeTensors(config));
  });

  test("a tied head is stored, and has no optimizer state of its own", async () => {
    const names = Object.keys(
      await describeTensors(await converted(saved("bridge/checkpoint"), { to: "dcp", names: "torchtitan" })),
    );
    expect(names.filter((name) => name.includes("output"))).toEqual(["output.weight"]);
    expect(names).toContain("optimizer.state.tok_embeddings.weight.exp_avg");
  });

  test("a router bias that Qwen lacks is written as zeros, and is not dropped once it is trained", async () => {
    const config = saved("torchtitan-0.4-qwen3_moe");
    const step = await converted(path.join(config, "step-2"), { to: "dcp", config, names: "torchtitan-0.2" });
    const tensors = await describeTensors(step);
    expect(tensors["layers.1.moe.expert_bias"].shape).toEqual([4]);
    expectTensors(await describeTensors(await converted(step, { to: "hf" })), published("torchtitan-0.4-qwen3_moe"));
    const rules = [{ add: "*.expert_bias", value: 1 }];
    await expect(converted(step, { to: "hf", rules })).rejects.toThrow(/adds this trained bias/);
  });
});

describe("Megatron-Bridge", () => {
  const run = saved("bridge/checkpoint");

  test("exports with no config", async () => {
    expectTensors(await describeTensors(await converted(run, { to: "hf" })), published("bridge"));
  });

  test("a reshard keeps the optimizer and the data position, and restates the layout", async () => {
    const output = await converted(run, { to: "megatron", tp: 1 });
    const isState = (name) => name.startsWith("optimizer.state.");
    expectTensors(pick(await describeTensors(output), isState), pick(await describeTensors(run), isState));
    const read = (folder, name) => fs.readFileSync(path.join(folder, name));
    for (const name of ["iter_0000002/train_state.pt", "latest_train_state.pt"])
      expect(read(output, name)).toEqual(read(run, "iter_0000002/train_state.pt"));
    const config = String(read(output, "iter_0000002/run_config.yaml"));
    expect(config).toContain("\n  tensor_model_parallel_size: 1\n");
    expect(config).toContain("\n  layernorm_epsilon: 1.0e-06\n");
  });

  test("a provider with code of its own needs a config", async () => {
    const copy = scratch();
    fs.cpSync(run, copy, { recursive: true });
    const file = path.join(copy, "iter_0000002/run_config.yaml");
    fs.writeFileSync(file, fs.readFileSync(file, "utf8").replace("GPTModelProvider", "GemmaModelProvider"));
    await expect(converted(copy, { to: "hf" })).rejects.toThrow(/Pass `config`/);
  });

  test("a list or a map in its settings is replaced whole", () => {
    const text = "model:\n  layout:\n  - - embedding\n    - loss\n  spec:\n    a: 1\n  eps: 1.0e-06\n";
    expect(withYamlValues(text, "", { "model.layout": "E|L", "model.spec": null, "model.absent": 1 })).toBe(
      'model:\n  layout: "E|L"\n  spec: null\n  eps: 1.0e-06\n',
    );
  });
});

test("verl's actor exports, and goes to Megatron with its optimizer and scheduler", async () => {
  const actor = saved("verl/actor");
  expectTensors(await describeTensors(await converted(actor, { to: "hf" })), published("verl"));
  const output = await converted(actor, { to: "megatron", tp: 2 });
  expectTensors(await describeTensors(output), readJson(saved("verl/expected-state.json")).tensors);
  expect((await open(output)).objects.get("opt_param_scheduler.lr_decay_style")).toBe("cosine");
});

describe("uneven pipelines", () => {
  test("the layout that a refusal suggests puts each layer on its rank", async () => {
    const model = modelFolder({ ...CONFIGS.deepseek_v3, num_hidden_layers: 3 });
    await expect(converted(model, { to: "megatron", pp: 2 })).rejects.toThrow("'Ett|tmL'");
    const output = await converted(model, { to: "megatron-torch", pipelineLayout: "Ett|tmL" });
    const layersOn = async (rank) => {
      const names = Object.keys(
        await describeTensors(path.join(output, `release/mp_rank_00_00${rank}/model_optim_rng.pt`)),
      );
      return new Set(names.flatMap((name) => /\w+\.layers\.\d/.exec(name)?.[0] ?? []));
    };
    expect(await layersOn(0)).toEqual(new Set(["decoder.layers.0", "decoder.layers.1"]));
    expect(await layersOn(1)).toEqual(new Set(["decoder.layers.0", "mtp.layers.0"]));
    expectTensorsAmong(await describeTensors(await converted(output, { to: "hf" })), await describeTensors(model));
    await expect(converted(model, { to: "megatron", pp: 3, pipelineLayout: "Ett|tmL" })).rejects.toThrow(
      /2 stages do not fit/,
    );
  });

  test.each([
    [1, "Et|t|m|L", 1],
    [1, "E|tt|mL", 1],
    [0, "Et|t|L", 2],
  ])("with %i layers for multi-token prediction, %s has the final norm on rank %i", async (count, layout, rank) => {
    const model = modelFolder({ ...CONFIGS.deepseek_v3, num_nextn_predict_layers: count });
    const output = await converted(model, { to: "megatron-torch", pipelineLayout: layout });
    const held = await describeTensors(path.join(output, `release/mp_rank_00_00${rank}/model_optim_rng.pt`));
    expect(Object.keys(held).join()).toContain("decoder.final_layernorm.weight");
    expectTensorsAmong(await describeTensors(await converted(output, { to: "hf" })), await describeTensors(model));
  });

  test("every suggestion is one that Megatron takes", () => {
    for (let stages = 2; stages <= 61; stages++)
      expect(objectionToLayout(suggestLayout(61, 1, stages), 61, 1, stages)).toBeUndefined();
  });

  test.each([
    ["t|tmL", /must be E/],
    ["Etm|tL", /must be E/],
    ["E(t|)*3mL", /3 layers/],
    ["Et|tL", /0 layers for multi-token/],
    ["Ett|m||L", /last stage of its rank/],
  ])("%s is refused", (layout, reason) => expect(objectionToLayout(layout, 2, 1, 2)).toMatch(reason));
});
