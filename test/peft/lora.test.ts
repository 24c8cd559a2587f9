import { createHash } from "node:crypto";
import fs from "node:fs";
import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { fixture, floats, folderOf, fresh, readJson, valuesIn } from "./support.ts";

const TO_HF = { to: "hf", sync: false } as const;
const identity = floats([2, 2], (index) => Number(index % 3 === 0));
const base = (tensors = {}, config = {}) =>
  folderOf(
    "model.safetensors",
    { "model.q.weight": identity, ...tensors },
    { "config.json": { model_type: "x", ...config } },
  );
/** Its product is [[3, 4], [6, 8]]. */
const pair = (module) => ({
  [`base_model.model.${module}.lora_A.weight`]: floats([1, 2], (index) => index + 3),
  [`base_model.model.${module}.lora_B.weight`]: floats([2, 1], (index) => index + 1),
});
const adapter = (tensors = {}, config = {}) =>
  folderOf(
    "adapter_model.safetensors",
    { ...pair("model.q"), ...tensors },
    { "adapter_config.json": { r: 1, lora_alpha: 1, ...config } },
  );

async function merge(source, mergeLora, options = {}) {
  const output = fresh();
  const { warnings } = await convert(source, output, { ...TO_HF, mergeLora, ...options });
  return { output, warnings, values: await valuesIn(output), config: readJson(output, "config.json") };
}

test.each(["peft-lora", "peft-lora-patterns"])("%s merges to what peft gave, bit for bit", async (name) => {
  for (const memory of [undefined, 4096]) {
    const { output } = await merge(fixture(`hf/${name}/base`), fixture(`hf/${name}/checkpoint`), { memory });
    const found = {};
    for (const [key, tensor] of (await open(output)).tensors) {
      const { dtype, shape, data } = await tensor.read();
      found[key] = { dtype, shape, sha256: createHash("sha256").update(data).digest("hex") };
    }
    expect(found).toEqual(readJson(fixture(`hf/${name}/expected-merged.json`)).tensors);
    expect(fs.readdirSync(output)).not.toContain("adapter_config.json");
  }
});

test.each(["lora-base-layer", "lora-stripped"])("%s needs a choice and an alpha, and both ways agree", async (name) => {
  const [source, config] = [fixture(`run-dir/${name}/checkpoint`), fixture(`run-dir/${name}/config.json`)];
  await expect(convert(source, fresh(), { ...TO_HF, config })).rejects.toThrow(/mergeLora.*to: "peft"/);
  await expect(merge(source, true, { config })).rejects.toThrow(/lora_alpha is unknown/);
  await expect(convert(source, fresh(), { to: "peft" })).rejects.toThrow(/lora_alpha is unknown/);

  const [configs, alone, bare] = [fresh(), fresh(), fresh()];
  fs.cpSync(config, `${configs}/config.json`);
  fs.writeFileSync(`${configs}/adapter_config.json`, '{"lora_alpha": 8}');
  await convert(source, alone, { to: "peft", config: `${configs}/adapter_config.json` });
  expect(readJson(alone, "adapter_config.json").target_modules).toContain("model.layers.0.self_attn.q_proj");
  await convert(source, bare, { ...TO_HF, config, exclude: ["*.lora_*"] });
  const [merged, plain] = [(await merge(source, true, { config: configs })).values, await valuesIn(bare)];
  expect(merged).toEqual((await merge(bare, alone)).values);
  expect(Object.keys(merged).sort()).toEqual(Object.keys(plain).sort());
  const q = "model.layers.0.self_attn.q_proj.weight";
  expect(merged[q]).not.toEqual(plain[q]);
});

test("a square weight is transposed by fan_in_fan_out, and a base may lack the adapter's prefix", async () => {
  expect((await merge(base(), adapter())).values["model.q.weight"]).toEqual([4, 4, 6, 9]);
  const bare = folderOf("model.safetensors", { "q.weight": identity }, { "config.json": {} });
  expect((await merge(bare, adapter({}, { fan_in_fan_out: true }))).values).toEqual({ "q.weight": [4, 6, 4, 9] });
});

test("an adapter on a tied head unties it, and any other leaves the tie", async () => {
  const tied = base({ "model.embed_tokens.weight": identity }, { tie_word_embeddings: true });
  const { values, config } = await merge(tied, adapter(pair("lm_head")));
  expect(values).toMatchObject({ "lm_head.weight": [4, 4, 6, 9], "model.embed_tokens.weight": [1, 0, 0, 1] });
  expect(config.tie_word_embeddings).toBe(false);
  const other = await merge(tied, adapter());
  expect([other.config.tie_word_embeddings, other.values["lm_head.weight"]]).toEqual([true, undefined]);
});

test("modules_to_save replace the base's, and may grow the vocabulary", async () => {
  const model = base({ "model.embed_tokens.weight": identity, "lm_head.weight": identity }, { vocab_size: 2 });
  const grown = floats([3, 2], (index) => index);
  const head = { "base_model.model.lm_head.weight": grown };
  const { values, config } = await merge(
    model,
    adapter({ ...head, "base_model.model.model.embed_tokens.weight": grown }),
  );
  expect([values["lm_head.weight"], config.vocab_size]).toEqual([[0, 1, 2, 3, 4, 5], 3]);
  await expect(merge(model, adapter(head))).rejects.toThrow(/resizes only one/);
});

test("a trained copy wins over the original that peft saves beside it", async () => {
  const grown = floats([3, 2], (index) => index);
  const saved = {
    "base_model.model.lm_head.original_module.weight": floats([3, 2], () => 9),
    "base_model.model.lm_head.modules_to_save.weight": grown,
    "base_model.model.lm_head.weight": grown,
  };
  const { values } = await merge(base({ "lm_head.weight": identity }, { vocab_size: 2 }), adapter(saved));
  expect(values).toEqual({ "lm_head.weight": [...grown.data], "model.q.weight": [4, 4, 6, 9] });
});

test("a saved embedding reaches the head that is tied to it, unless it is a copy of its own", async () => {
  const tied = base({ "model.embed_tokens.weight": identity }, { tie_word_embeddings: true });
  const saved = { "base_model.model.model.embed_tokens.weight": floats([2, 2], () => 7) };
  const shared = await merge(tied, adapter(saved));
  expect([shared.config.tie_word_embeddings, shared.values["lm_head.weight"]]).toEqual([true, undefined]);
  expect(shared.values["model.embed_tokens.weight"]).toEqual([7, 7, 7, 7]);
  const apart = await merge(tied, adapter(saved, { modules_to_save: ["embed_tokens"] }));
  expect([apart.config.tie_word_embeddings, apart.values["lm_head.weight"]]).toEqual([false, [1, 0, 0, 1]]);
});

test("biases that were trained and not saved are refused", async () => {
  const bias = floats([2], () => 1);
  const [model, config] = [base({ "model.q.bias": bias }), { bias: "lora_only" }];
  await expect(merge(model, adapter({}, config))).rejects.toThrow(/model\.q\.bias.*not saved with the adapter/s);
  expect((await merge(model, adapter({}, config), { allow: ["misfit"] })).values["model.q.bias"]).toEqual([1, 1]);
  const saved = { "base_model.model.model.q.base_layer.bias": bias };
  expect((await merge(model, adapter(saved, config))).warnings.join()).not.toMatch(/bias/);
});

test("DoRA gives each row its trained length", async () => {
  const lengths = { "base_model.model.model.q.lora_magnitude_vector": floats([2], (row) => [10, 1][row]) };
  const { values } = await merge(
    base({ "model.q.weight": floats([2, 2], () => 0) }),
    adapter(lengths, { use_dora: true }),
  );
  expect(values["model.q.weight"]).toEqual([6, 8, 0.6, 0.8].map((it) => expect.closeTo(it, 5)));
});

test("square experts are adapted the way round that the adapter's release of peft took them", async () => {
  const stack = base({ "model.experts.up_proj": floats([2, 2, 2], () => 0) });
  const factors = {
    "base_model.model.model.experts.lora_A.weight": floats([2, 2], (index) => index + 1),
    "base_model.model.model.experts.lora_B.weight": floats([2, 2], (index) => 10 ** index),
  };
  const merged = async (peft_version) =>
    (await merge(stack, adapter(factors, { target_parameters: ["up_proj"], peft_version }))).values[
      "model.experts.up_proj"
    ];
  expect(await merged("0.22.0")).toEqual([1, 2, 100, 200, 30, 40, 3000, 4000]);
  expect(await merged("0.18.1")).toEqual([1, 100, 2, 200, 30, 3000, 40, 4000]);
  await expect(merged(undefined)).rejects.toThrow(/square.*peft_version/s);
});

test.each([2, 1100])("a merge that rounds away its update to %i rows needs a dtype", async (size) => {
  const ones = { dtype: "BF16", shape: [size, size], data: new Uint16Array(size * size).fill(0x3f80) };
  const model = base({ "model.q.weight": ones });
  const adding = (step) =>
    adapter({
      "base_model.model.model.q.lora_A.weight": floats([1, size], () => 1),
      "base_model.model.model.q.lora_B.weight": floats([size, 1], () => step),
    });
  const plan = (step, options = {}) =>
    convert(model, fresh(), { ...TO_HF, mergeLora: adding(step), dryRun: true, ...options });
  // bfloat16 has steps of 2^-7 above 1.
  await expect(plan(0.6 * 2 ** -7)).rejects.toThrow(/round away 67% of the update.*float32/s);
  await plan(0.6 * 2 ** -7, { dtype: "bfloat16" });
  await plan(0.8 * 2 ** -7);
});

test("the base's tokenizer stays, unless the adapter's has other tokens or another template", async () => {
  const tokenizer = { model: { vocab: { a: 0 } }, added_tokens: [{ id: 1, content: "<s>" }] };
  const settings = { eos_token: { content: "<s>" }, chat_template: "t" };
  const model = base();
  fs.writeFileSync(`${model}/tokenizer.json`, JSON.stringify(tokenizer));
  fs.writeFileSync(`${model}/tokenizer_config.json`, JSON.stringify(settings));
  const isReplaced = async (change, files = {}) => {
    const saved = {
      "tokenizer.json": { ...tokenizer, truncation: 8, ...change },
      "tokenizer_config.json": { eos_token: "<s>" },
    };
    const folder = folderOf("adapter_model.safetensors", pair("model.q"), {
      "adapter_config.json": { lora_alpha: 1 },
      "chat_template.jinja": "t",
      ...saved,
      ...files,
    });
    return "truncation" in readJson((await merge(model, folder)).output, "tokenizer.json");
  };
  expect(await isReplaced({})).toBe(false);
  expect(await isReplaced({ added_tokens: [{ id: 1, content: "<tool>" }] })).toBe(true);
  expect(await isReplaced({}, { "tokenizer_config.json": { eos_token: "a" } })).toBe(true);
  expect(await isReplaced({}, { "chat_template.jinja": "u" })).toBe(true);
});

test.each([
  [{}, { use_dora: true }, /use_dora/],
  [{}, { lora_bias: true }, /lora_bias/],
  [pair("model.q.base_layer"), {}, /no model\.q\.base_layer\.weight/],
  [{}, { peft_type: "IA3" }, /IA3/],
  [{}, { init_lora_weights: "pissa" }, /pissa/],
  [{}, { r: 8 }, /rank 1, and the config says 8/],
  [{}, { lora_alpha: undefined }, /no lora_alpha/],
  [{ "base_model.model.model.q.lora_magnitude_vector": identity }, {}, /\[2, 2\], and model\.q\.weight has 2 outputs/],
  [pair("model.k"), {}, /no model\.k\.weight/],
  [{ "base_model.model.stray.weight": identity }, {}, /no stray\.weight/],
  [{ "base_model.model.model.q.lora_A.weight": floats([1, 3], () => 1) }, {}, /adapts a weight of \[2, 3\]/],
  [{ "base_model.model.model.q.lora_A.weight": floats([0], () => 1) }, {}, /placeholder/],
])("adapter %# is refused by name", async (tensors, config, message) => {
  await expect(merge(base(), adapter(tensors, config))).rejects.toThrow(message);
});

test("damage to a weight that is only read to be merged is noticed", async () => {
  const source = fresh("base.pt");
  await convert(base(), source);
  const bytes = fs.readFileSync(source);
  bytes[bytes.indexOf(Buffer.from(identity.data.buffer))] ^= 1;
  fs.writeFileSync(source, bytes);
  await expect(merge(source, adapter())).rejects.toThrow(/fail their checksum/);
});

test("the adapter is a source too, and is never overwritten", async () => {
  const folder = adapter();
  const options = { ...TO_HF, mergeLora: folder, overwrite: true };
  await expect(convert(base(), folder, options)).rejects.toThrow(/the destination is the source/);
  expect(fs.readdirSync(folder)).toContain("adapter_model.safetensors");
});
