// An export that transformers or peft would load as another model is refused, and the model's own files come along.
import fs from "node:fs";
import { describe, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { entryAt } from "../../src/state/entry.ts";
import { Report } from "../../src/state/report.ts";
import { fitConfig } from "../../src/transforms/fit-config.ts";
import { serveFolder } from "../hub/server.ts";
import { floats, folderOf, fresh, valuesIn } from "../peft/support.ts";
import { counting, refusal, saveTorch } from "../support/checkpoints.ts";

const weights = (...names) => Object.fromEntries(names.map((name) => [name, floats([2, 2], (index) => index)]));
const model = (files, tensors = weights("w")) =>
  folderOf("model.safetensors", tensors, { "config.json": {}, ...files });

/** The output's files besides its weights, with their text. */
async function exported(source, options = {}) {
  const output = fresh();
  await convert(source, output, { to: "hf", sync: false, ...options });
  const names = fs.readdirSync(output).filter((name) => !name.endsWith(".safetensors"));
  return Object.fromEntries(names.map((name) => [name, fs.readFileSync(`${output}/${name}`, "utf8")]));
}

describe("the tokenizer", () => {
  const BASE = {
    "config.json": '{"model_type": "base"}',
    "generation_config.json": "base",
    "tokenizer.json": "base",
    "tokenizer_config.json": "base",
    "chat_template.jinja": "base",
  };

  test("and the generation settings stay the source's, unmixed with those beside the config", async () => {
    const own = { "tokenizer.model": "own", "tokenizer_config.json": "own", "generation_config.json": "own" };
    for (const config of [model(BASE), `${model(BASE)}/config.json`])
      expect(await exported(model(own), { config })).toEqual({ ...own, "config.json": BASE["config.json"] });
  });

  test("comes from beside the config if the source has none, under the source's own template", async () => {
    expect(await exported(model({}), { config: model(BASE) })).toEqual(BASE);
    const own = { "tokenizer_config.json": '{"chat_template": "own"}' };
    const { "chat_template.jinja": _, ...rest } = BASE;
    expect(await exported(model(own), { config: model(BASE) })).toEqual({ ...rest, ...own });
  });

  test("is replaced as a whole by the one given", async () => {
    const files = await exported(model(BASE), { tokenizer: model({ "tokenizer.model": "given" }) });
    expect(files).toEqual({
      "config.json": BASE["config.json"],
      "generation_config.json": "base",
      "tokenizer.model": "given",
    });
    expect((await refusal(exported(model(BASE), { tokenizer: model({}) }))).reason).toMatch(
      /no folder with a tokenizer/,
    );
  });
});

test("a model's own code comes with all that it imports, from a folder, a web server or beside the config", async () => {
  const files = {
    "config.json": '{"auto_map": {"AutoModel": "toy.Toy", "AutoConfig": "org/other--theirs.Config"}}',
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
    "toy.py": "import os\nfrom .rotary import turn\ndef f():\n    from . import (\n  norms as n, # both\n  gates)\n",
    "rotary.py": "from .toy import f\n",
    "norms.py": "pass",
    "gates.py": "pass",
    "words.py": "pass",
  };
  const folder = model({ ...files, "train.py": "pass" });
  expect(await exported(folder)).toEqual(files);
  expect(await exported((await serveFolder(folder)).url)).toEqual(files);
  expect(await exported(model({}), { config: `${folder}/config.json`, dequantize: true })).toEqual(files);
});

describe("weights that do not fit the config", () => {
  const layers = (...numbers) => weights(...numbers.map((number) => `model.layers.${number}.w`));

  test.each([
    [{ num_hidden_layers: 1 }, layers(0, 1), /ignore the extra/],
    [{ num_hidden_layers: 3 }, layers(0, 1), /make up the missing/],
    [{ num_hidden_layers: 2 }, layers(0, 2), /make up the missing/],
    [{ num_hidden_layers: 1, num_nextn_predict_layers: 1 }, layers(0, 1, 2), /ignore the extra/],
    [{ text_config: { num_hidden_layers: 2 } }, weights("model.language_model.layers.0.w"), /make up the missing/],
    [
      { architectures: ["ToyForCausalLM"], tie_word_embeddings: false },
      weights("model.layers.0.attention.output.w"),
      /no lm_head/,
    ],
  ])("are refused unless allowed: %j", async (config, tensors, reason) => {
    const source = model({ "config.json": config }, tensors);
    const error = await refusal(exported(source));
    expect([error.reason, error.hint]).toEqual([expect.stringMatching(reason), expect.stringContaining("misfit")]);
    const { warnings } = await convert(source, fresh(), { to: "hf", dryRun: true, allow: ["misfit"] });
    expect(warnings).toEqual([expect.stringMatching(reason)]);
  });

  test.each([
    [{ num_hidden_layers: 2, num_nextn_predict_layers: 1 }, layers(0, 1, 2)],
    [{ num_hidden_layers: 2, num_nextn_predict_layers: 1 }, layers(0, 1)],
  ])("are not seen in a sound model: %j", async (config, tensors) => {
    const { warnings } = await convert(model({ "config.json": config }, tensors), fresh(), { to: "hf", dryRun: true });
    expect(warnings).toEqual([]);
  });

  test("include those that were saved without values", async () => {
    const entries = [entryAt(["w"], counting([2]), { kind: "weight", parameter: "w" })];
    const source = { format: "deepspeed", origin: "", entries, sideFiles: new Map(), unsavedWeights: ["gate.weight"] };
    const context = { source, isOwnConfig: false, willQuantize: false, report: new Report() };
    await expect(fitConfig(source, context)).rejects.toThrow(/no values.*gate\.weight.*fillFrom/);
  });
});

describe("an adapter", () => {
  const LORA = { "q.lora_A.weight": floats([1, 2], () => 1), "q.lora_B.weight": floats([2, 1], () => 1) };
  const adapter = (config, tensors = {}) =>
    folderOf(
      "adapter_model.safetensors",
      { ...LORA, ...tensors },
      { "adapter_config.json": { lora_alpha: 1, ...config } },
    );
  const run = (state) =>
    saveTorch(fresh("run.pt"), {
      model: {
        "base_model.model.q.base_layer.weight": counting([2, 2]),
        "base_model.model.q.lora_A.default.weight": counting([1, 2]),
        "base_model.model.q.lora_B.default.weight": counting([2, 1]),
        "base_model.model.norm.weight": counting([2]),
      },
      optimizer: { state, param_groups: [{ lr: 1 }] },
    });
  const moment = (...shape) => ({ exp_avg: counting(shape) });

  test.each([{}, { weightsOnly: true }])("takes along the weights that have optimizer state: %j", async (options) => {
    const output = fresh();
    const source = await run({ "base_model.model.norm.weight": moment(2) });
    await convert(source, output, { to: "peft", config: adapter({}), sync: false, ...options });
    const names = [...(await open(output)).tensors.keys()].map((name) => name.replace("base_model.model.", ""));
    expect(names.sort()).toEqual(["norm.weight", "q.lora_A.weight", "q.lora_B.weight"]);
  });

  test("is refused if numbered optimizer state shows that more was trained", async () => {
    const options = { to: "peft", config: adapter({}), dryRun: true } as const;
    const factors = { 0: moment(1, 2), 1: moment(2, 1) };
    await convert(await run(factors), fresh(), options);
    const error = await refusal(convert(await run({ ...factors, 2: moment(2) }), fresh(), options));
    expect(error.reason).toMatch(/trained 6 elements.*only 4/);
  });

  test.each([
    [{ kasa_config: { beta: 1 } }, {}, /kasa_config/],
    [{}, weights("q.lora_diag"), /KaSA/],
    [{}, weights("q.lora_novelty.weight"), /unknown variant/],
    [{ init_lora_weights: "astra" }, {}, /astra/],
    [{ init_lora_weights: "novelty" }, {}, /novelty/],
    [{ modules_to_save: ["score"] }, weights("score.weight"), /no place for it/],
  ])("is not merged as plain LoRA if it is more: %j", async (config, tensors, reason) => {
    const mergeLora = adapter(config, tensors);
    expect((await refusal(exported(model({}, weights("q.weight")), { mergeLora }))).reason).toMatch(reason);
  });

  test("has its alpha from verl's lora_train_meta.json", async () => {
    const source = model({ "lora_train_meta.json": { r: 1, lora_alpha: 10 } }, { ...weights("q.weight"), ...LORA });
    const output = fresh();
    await convert(source, output, { to: "hf", mergeLora: true, sync: false });
    expect(await valuesIn(output)).toEqual({ "q.weight": [10, 11, 12, 13] });
    expect(JSON.parse((await exported(source, { to: "peft" }))["adapter_config.json"]).lora_alpha).toBe(10);
  });
});
