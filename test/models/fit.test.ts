// An export fits its config, has the config mended, or is refused; and a base model fills in what a save lacks.
import { describe, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { floats, folderOf, fresh, readJson, valuesIn } from "../peft/support.ts";
import { refusal } from "../support/checkpoints.ts";

const SIZES = { hidden_size: 4, intermediate_size: 6, num_attention_heads: 2, num_key_value_heads: 2, head_dim: 2 };
const LLAMA = {
  ...SIZES,
  model_type: "llama",
  architectures: ["LlamaForCausalLM"],
  num_hidden_layers: 1,
  vocab_size: 5,
  attention_bias: false,
};
const LAYER = "model.layers.0";
const SHAPES = {
  "model.embed_tokens.weight": [5, 4],
  ...Object.fromEntries([..."qkvo"].map((it) => [`${LAYER}.self_attn.${it}_proj.weight`, [4, 4]])),
  [`${LAYER}.mlp.gate_proj.weight`]: [6, 4],
  [`${LAYER}.mlp.up_proj.weight`]: [6, 4],
  [`${LAYER}.mlp.down_proj.weight`]: [4, 6],
  [`${LAYER}.input_layernorm.weight`]: [4],
  [`${LAYER}.post_attention_layernorm.weight`]: [4],
  "model.norm.weight": [4],
  "lm_head.weight": [5, 4],
};
const without = (pattern) => Object.fromEntries(Object.entries(SHAPES).filter(([name]) => !pattern.test(name)));
const tensors = (shapes, value) =>
  Object.fromEntries(Object.entries(shapes).map(([name, shape]) => [name, floats(shape, () => value)]));
const published = (shapes, config = {}) =>
  folderOf("model.safetensors", tensors(shapes, 0), { "config.json": { ...LLAMA, ...config } });
const trained = (shapes) => `${folderOf("trained.safetensors", tensors(shapes, 1))}/trained.safetensors`;

async function exported(shapes, config = {}, options = {}) {
  const output = fresh();
  const { warnings } = await convert(trained(shapes), output, {
    to: "hf",
    sync: false,
    config: published(SHAPES, config),
    ...options,
  });
  return { output, warnings, config: readJson(output, "config.json") };
}

describe("an export", () => {
  test.each([
    ["without its MLP", without(/mlp/), {}, /needs "model.layers.0.mlp.gate_proj.weight" and 2 more.*fillFrom/],
    ["without its head", without(/lm_head/), {}, /no lm_head.weight/],
    ["without the biases of its config", SHAPES, { attention_bias: true }, /q_proj.bias/],
    [
      "with biases that its config lacks",
      { ...SHAPES, [`${LAYER}.self_attn.q_proj.bias`]: [4] },
      {},
      /ignore.*q_proj.bias/,
    ],
    ["with another model's norms", { ...SHAPES, [`${LAYER}.self_attn.q_norm.weight`]: [2] }, {}, /ignore.*q_norm/],
    ["of another width", SHAPES, { intermediate_size: 8 }, /\[6, 4\].*intermediate_size.*\[8, 4\]/],
    ["with a size in quotes", SHAPES, { hidden_size: "4" }, /hidden_size.*whole number/],
    ["with only its embedding grown", { ...SHAPES, "model.embed_tokens.weight": [7, 4] }, {}, /vocab_size/],
    ["whose vocabulary ends before its end token", SHAPES, { vocab_size: 9, eos_token_id: 8 }, /vocab_size/],
    ["with a trainer's config", SHAPES, { model_type: undefined }, /no model_type/],
  ])("%s is refused", async (_, shapes, config, message) => {
    expect((await refusal(exported(shapes, config))).message).toMatch(message);
  });

  test.each([
    ["a tied head", without(/lm_head/), { tie_word_embeddings: true }],
    ["an old buffer", { ...SHAPES, [`${LAYER}.self_attn.rotary_emb.inv_freq`]: [1] }, {}],
    [
      "a layer for multi-token prediction",
      { ...SHAPES, "model.layers.1.eh_proj.weight": [4, 8] },
      { num_nextn_predict_layers: 1 },
    ],
    ["the class that FSDP2 names", SHAPES, { architectures: ["FSDPLlamaForCausalLM"] }],
  ])("with %s is sound", async (_, shapes, config) => {
    expect((await exported(shapes, config)).warnings).toEqual([]);
  });

  test.each([
    [SHAPES, { vocab_size: 3 }, { vocab_size: 5 }],
    [SHAPES, { quantization_config: { quant_method: "fp8" } }, { quantization_config: undefined }],
    [
      { ...without(/lm_head/), "score.weight": [1, 4] },
      {},
      { architectures: ["LlamaForSequenceClassification"], id2label: { 0: "LABEL_0" } },
    ],
  ])("has its config mended: %#", async (shapes, given, mended) => {
    const { config, warnings } = await exported(shapes, given);
    for (const [key, value] of Object.entries(mended)) expect(config[key]).toEqual(value);
    expect(warnings).toHaveLength(1);
  });

  test.each([{ model_type: "toy" }, { auto_map: { AutoModelForCausalLM: "org/repo--toy.Toy" } }])(
    "of %j says that it was not checked",
    async (config) => {
      expect((await exported(without(/mlp/), config)).warnings.join()).toMatch(/not checked/);
    },
  );

  test("keeps in float32 what transformers does", async () => {
    const bias = `${LAYER}.mlp.gate.e_score_correction_bias`;
    const config = { model_type: "deepseek_v3", architectures: ["DeepseekV3ForCausalLM"] };
    const { output } = await exported({ [bias]: [2], "model.norm.weight": [4] }, config, {
      dtype: "bfloat16",
      allow: ["misfit"],
    });
    await using checkpoint = await open(output);
    expect([bias, "model.norm.weight"].map((name) => checkpoint.tensors.get(name).dtype)).toEqual([
      "float32",
      "bfloat16",
    ]);
  });
});

describe("filling from a base", () => {
  const filledIn = async (output) =>
    Object.entries(await valuesIn(output)).flatMap(([name, [first]]) => (first === 0 ? [name] : []));

  test("takes only what is missing, and says so", async () => {
    const { output, warnings } = await exported(without(/up_proj/), {}, { fillFrom: published(SHAPES) });
    expect(await filledIn(output)).toEqual([`${LAYER}.mlp.up_proj.weight`]);
    expect(warnings).toEqual([expect.stringMatching(/filled 1 weights.*model\.layers\.\*\.mlp/)]);
  });

  test.each([
    ["the stale side of a tie", without(/lm_head/), { tie_word_embeddings: true }],
    ["a head that training replaced", { ...without(/lm_head/), "score.weight": [1, 4] }, {}],
  ])("leaves out %s", async (_, shapes, config) => {
    const { output } = await exported(shapes, config, { fillFrom: published(SHAPES, config) });
    expect(await filledIn(output)).toEqual([]);
  });

  test.each([
    [{ "policy.layers.0.w": [4] }, SHAPES, /would not replace/],
    [without(/norm/), { ...SHAPES, [`${LAYER}.mlp.up_proj.weight`]: [8, 4] }, /another model/],
  ])("refuses weights that are not the base's: %#", async (shapes, base, message) => {
    expect((await refusal(exported(shapes, {}, { fillFrom: published(base) }))).message).toMatch(message);
  });
});
