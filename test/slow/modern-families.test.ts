// The families with latent attention, shared experts, delta nets or Mamba. Real Megatron judges them in test/interop.
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { modelOfConfig } from "../../src/models/config.ts";
import { shapesOf } from "../../src/models/translate.ts";
import { BRIDGE_ONLY, CONFIGS, VISION_CONFIGS } from "../models/modern-configs.ts";
import { describeTensors, readJson, readTensors, writeTensors } from "../models/support.ts";
import { counting, saveDcp } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const COPIES = /layers\.\d+\.(embed_tokens|shared_head\.head)\./;

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { to: "megatron", sync: false, ...options });
  return output;
}

/** A model folder in which every element has a value of its own. */
function model(config, keeps = (_name: string) => true) {
  const folder = scratch();
  fs.writeFileSync(path.join(folder, "config.json"), JSON.stringify(config));
  const described = modelOfConfig(config, "");
  const isStored = (name) => keeps(name) && !(described.architecture.tied && name === "lm_head.weight");
  const shapes = [...shapesOf(described, "hf")].filter(([name]) => isStored(name));
  writeTensors(path.join(folder, "model.safetensors"), Object.fromEntries(shapes.map(([name, it]) => [name, [it]])));
  return folder;
}

const withoutCopies = async (folder) =>
  Object.fromEntries(Object.entries(await describeTensors(folder)).filter(([name]) => !COPIES.test(name)));

test.each(Object.keys(CONFIGS))("%s passes through both formats, under both specs", async (type) => {
  const source = model(CONFIGS[type]);
  const ep = ["phi3", "gemma3_text", "qwen3", "qwen3_5_text"].includes(type) ? 1 : 2;
  const allow = BRIDGE_ONLY.includes(type) ? ["architecture"] : [];
  // Megatron cannot cut a tied model with multi-token prediction into stages.
  const pp = type === "qwen3_5_text" ? 1 : 2;
  const perRank = await converted(source, { to: "megatron-torch", tp: 2, pp, ep, spec: "local", allow });
  const whole = await converted(perRank, { tp: 1, spec: "te" });
  expect(await withoutCopies(await converted(whole, { to: "hf" }))).toEqual(await describeTensors(source));
});

describe("multi-token prediction", () => {
  const config = CONFIGS.deepseek_v3;

  test("is published with copies of the embedding and the head, which Megatron does not store", async () => {
    const exported = await converted(await converted(model(config), {}), { to: "hf" });
    const tensors = await describeTensors(exported);
    expect(tensors["model.layers.2.embed_tokens.weight"]).toEqual(tensors["model.embed_tokens.weight"]);
    expect(tensors["model.layers.2.shared_head.head.weight"]).toEqual(tensors["lm_head.weight"]);
    expect(await describeTensors(await converted(await converted(exported, {}), { to: "hf" }))).toEqual(tensors);
  });

  test("may be in the config and not in the weights, but not half there", async () => {
    const source = model(config, (name) => !name.includes(".layers.2."));
    const exported = await converted(await converted(source, {}), { to: "hf", config: source });
    expect(await describeTensors(exported)).toEqual(await describeTensors(source));
    await expect(
      converted(
        model(config, (name) => !name.includes("hnorm")),
        {},
      ),
    ).rejects.toThrow(/hnorm.*missing/);
  });

  test("has a copy of the embedding on its stage", async () => {
    const raw = await open(await converted(model(config), { to: "megatron-torch", pp: 2 }), { raw: true });
    const names = [...raw.tensors.keys()].filter((name) => name.startsWith("mp_rank_00_001"));
    expect(names[0]).toMatch(/embedding\.word_embeddings\.weight$/);
    await expect(converted(model({ ...config, tie_word_embeddings: true }), { pp: 2 })).rejects.toThrow(/one stage/);
  });
});

const { rope_parameters: yarn } = CONFIGS.deepseek_v3 as { rope_parameters?: object };
test.each([
  [
    { ...CONFIGS.deepseek_v3, model_type: "kimi_k2", rope_parameters: { ...yarn, beta_fast: 1 } },
    /flag for beta_fast=1/,
  ],
  [{ ...CONFIGS.deepseek_v3, rms_norm_eps: 1e-5 }, /epsilon of 0.00001 in Megatron/],
  [CONFIGS.gemma3_text, /no flag for Gemma's/],
])("an import that Megatron's flags would compute otherwise must be allowed: %#", async (config, message) => {
  const source = model(config);
  await expect(converted(source, {})).rejects.toThrow(message);
  const allow = ["architecture"];
  const exported = await converted(await converted(source, { allow }), { to: "hf", allow });
  expect(readJson(exported, "config.json").model_type).toBe(config.model_type);
});

test("TP must divide Mamba's groups, and not only their rows", async () => {
  const source = model({ ...CONFIGS.nemotron_h, n_groups: 1, ssm_state_size: 4 });
  await expect(converted(source, { tp: 2 })).rejects.toThrow(/mamba_num_groups is 1/);
});

test("a hybrid model's pattern marks its stages", async () => {
  const patternOf = async (run) =>
    ((await open(run)).get("args") as { hybrid_layer_pattern: string }).hybrid_layer_pattern;
  const staged = await converted(model(CONFIGS.nemotron_h), { pp: 2, vpp: 2 });
  expect(await patternOf(staged)).toBe("M|-|*|E");
  expect(await patternOf(await converted(staged, { pp: 1 }))).toBe("M-*E");
});

test.each([
  ["a tied model's copy of its embedding", { ...CONFIGS.qwen3, tie_word_embeddings: true }, { pp: 2 }],
  ["experts that TP leaves whole", CONFIGS.gpt_oss, { tp: 2 }],
])("per-rank files without args still tell %s", async (_, config, layout) => {
  const bare = await converted(await converted(model(config), { tp: 2 }), {
    to: "safetensors",
    weightsOnly: true,
    tokenizer: false,
  });
  const file = path.join(scratch(), "weights.safetensors");
  fs.copyFileSync(bare, file);
  const tensors = await describeTensors(await converted(file, { to: "megatron-torch", ...layout }));
  expect(tensors).toEqual(await describeTensors(file));
});

describe("a quantized release", () => {
  /** The model of `config`, with each weight that `quantized` gives tensors for stored as those. */
  function release(config, quantized) {
    const folder = scratch();
    fs.writeFileSync(path.join(folder, "config.json"), JSON.stringify({ ...config, dtype: "bfloat16" }));
    const header = {};
    let end = 0;
    for (const [name, shape] of shapesOf(modelOfConfig(config, ""), "hf")) {
      for (const [suffix, dtype, size, own] of quantized(name, shape) ?? [["", "BF16", 2, shape]]) {
        const length = own.reduce((product, it) => product * it, size);
        header[name + suffix] = { dtype, shape: own, data_offsets: [end, end + length] };
        end += length;
      }
    }
    const text = Buffer.from(JSON.stringify(header));
    // Bytes below 64 are finite in every dtype.
    const data = Buffer.from(Uint8Array.from({ length: end }, (_, at) => 32 + ((at * at) % 31)));
    const length = Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer);
    fs.writeFileSync(path.join(folder, "model.safetensors"), Buffer.concat([length, text, data]));
    return folder;
  }

  const float8 = (name, shape) =>
    name.includes("_proj")
      ? [
          ["", "F8_E4M3", 1, shape],
          ["_scale_inv", "F32", 4, shape.map((it) => Math.ceil(it / 8))],
        ]
      : undefined;
  const mxfp4 = (name, [count, inputs, outputs]) =>
    /experts\.\w+_proj$/.test(name)
      ? [
          ["_blocks", "U8", 1, [count, outputs, inputs / 32, 16]],
          ["_scales", "U8", 1, [count, outputs, inputs / 32]],
        ]
      : undefined;

  test.each([
    [{ ...CONFIGS.deepseek_v3, quantization_config: { quant_method: "fp8", weight_block_size: [8, 8] } }, float8],
    // As wide as it takes for the engine to interleave gate and up.
    [
      { ...CONFIGS.gpt_oss, hidden_size: 32, intermediate_size: 1024, quantization_config: { quant_method: "mxfp4" } },
      mxfp4,
    ],
  ])("imports with its scales applied, and not without: %#", async (config, quantized) => {
    const source = release(config, quantized);
    await expect(converted(source, {})).rejects.toThrow(/dequantize/);
    const exported = await converted(await converted(source, { dequantize: true, tp: 2 }), { to: "hf" });
    expect(await withoutCopies(exported)).toEqual(
      await describeTensors(await converted(source, { to: "hf", dequantize: true })),
    );
  });
});

describe("a vision-language model", () => {
  const withText = (config, fields) => ({ ...config, text_config: { ...config.text_config, ...fields } });

  test.each(Object.keys(VISION_CONFIGS))(
    "%s passes through both formats, and its args give its config",
    async (type) => {
      const source = model(VISION_CONFIGS[type]);
      const perRank = await converted(source, { to: "megatron-torch", tp: 2, pp: 2, ep: type.endsWith("moe") ? 2 : 1 });
      const whole = await converted(perRank, { tp: 1 });
      fs.rmSync(path.join(whole, "release/config.json"));
      const exported = await converted(whole, { to: "hf" });
      expect(await describeTensors(exported)).toEqual(await describeTensors(source));
      const [made, given] = [exported, source].map((it) => modelOfConfig(readJson(it, "config.json"), ""));
      expect([made.family.modelType, made.architecture.tower]).toEqual([type, given.architecture.tower]);
    },
  );

  test.each([
    ["megatron", "give the folder to Megatron-Bridge as checkpoint.pretrained_checkpoint"],
    ["megatron-torch", "Megatron-Bridge loads no per-rank files"],
  ] as const)("says how the output of %s is loaded", async (to, advice) => {
    const { warnings } = await convert(model(VISION_CONFIGS.qwen3_vl), path.join(scratch(), "out"), {
      to,
      sync: false,
    });
    expect(warnings.filter((it) => it.includes("Bridge"))).toEqual([expect.stringContaining(advice)]);
  });

  test("exports with its published config", async () => {
    const config = { ...VISION_CONFIGS.qwen3_vl, architectures: ["Qwen3VLForConditionalGeneration"] };
    const source = model(config);
    const exported = await converted(await converted(source, {}), { to: "hf", config: source });
    expect(await describeTensors(exported)).toEqual(await describeTensors(source));
  });

  test("whose tower was frozen under FSDP keeps its optimizer through per-rank files", async () => {
    const config = model(VISION_CONFIGS.qwen3_vl);
    const weights = Object.entries<[number[]]>((await readTensors(config)) as never).map(
      ([name, [shape]]) => [name, counting(shape)] as const,
    );
    const trained = weights.filter(([name]) => !name.includes("visual"));
    const state = trained.map(([name, value]) => [name, { exp_avg: value, exp_avg_sq: value, step: 2 }]);
    const group = { lr: 0.1, betas: [0.9, 0.99], eps: 1e-8, weight_decay: 0, params: trained.map(([name]) => name) };
    const optimizer = { state: Object.fromEntries(state), param_groups: [group] };
    const source = await saveDcp(scratch(), { model: Object.fromEntries(weights), optimizer });
    const perRank = await converted(source, { to: "megatron-torch", config, tp: 2, dtype: "bfloat16" });
    const moments = Object.keys(await describeTensors(perRank)).filter((name) => name.endsWith(".exp_avg"));
    expect(moments).toContain("optimizer.state.language_model.decoder.final_layernorm.weight.exp_avg");
    expect(moments.filter((name) => name.includes("vision_model"))).toEqual([]);
  });

  test("has its tower on the first stage alone", async () => {
    const raw = await open(await converted(model(VISION_CONFIGS.qwen3_5), { to: "megatron-torch", pp: 2 }), {
      raw: true,
    });
    const holders = [...raw.tensors.keys()]
      .filter((name) => name.includes("vision_model"))
      .map((it) => it.split(".")[0]);
    expect(new Set(holders)).toEqual(new Set(["mp_rank_00_000"]));
  });

  test("imports Qwen3-VL's experts either way round, and exports them as they are published", async () => {
    const source = model(VISION_CONFIGS.qwen3_vl_moe);
    const name = "model.language_model.layers.0.mlp.experts.gate_up_proj";
    expect((await describeTensors(source))[name].shape).toEqual([4, 16, 12]);
    const held = await converted(source, { to: "dcp", names: "transformers" });
    expect((await describeTensors(held))[name].shape).toEqual([4, 12, 16]);
    expect(await describeTensors(await converted(await converted(held, {}), { to: "hf" }))).toEqual(
      await describeTensors(source),
    );
  });

  test("imports Qwen3.5's files, which stack the decoder's experts and not the others", async () => {
    const [source, mixed] = [model(VISION_CONFIGS.qwen3_5_moe), scratch()];
    const stacked = await readTensors(
      await converted(await converted(source, {}), { to: "safetensors", names: "transformers" }),
    );
    const isMtp = ([name]: [string, unknown]) => name.startsWith("mtp.");
    const apart = Object.entries(await readTensors(source)).filter(isMtp);
    const tensors = [...Object.entries(stacked).filter((it) => !isMtp(it)), ...apart];
    writeTensors(path.join(mixed, "model.safetensors"), Object.fromEntries(tensors));
    expect(await describeTensors(await converted(mixed, { config: source }))).toEqual(
      await describeTensors(await converted(source, {})),
    );
  });

  test.each([
    [{ rope_parameters: { rope_type: "yarn", factor: 3 } }, /rope_type is "yarn" in a multimodal model/],
    [{ mlp_only_layers: [0] }, /text_config.mlp_only_layers is \[0\]/],
  ])("is refused with %j, which Bridge would ignore", async (fields, message) => {
    await expect(converted(model(withText(VISION_CONFIGS.qwen3_vl_moe, fields)), {})).rejects.toThrow(message);
  });

  test("is refused with a config whose tower has other heads, although the shapes fit", async () => {
    const config = VISION_CONFIGS.qwen3_vl;
    const other = model({ ...config, vision_config: { ...config.vision_config, num_heads: 4 } });
    await expect(converted(await converted(model(config), {}), { to: "hf", config: other })).rejects.toThrow(
      "tower.heads: 2 against 4",
    );
  });

  test("needs a config if no args describe its tower", async () => {
    const trained = writeTensors(path.join(scratch(), "weights.safetensors"), {
      "language_model.embedding.word_embeddings.weight": [[8, 4]],
      "vision_model.pos_embed.weight": [[4, 4]],
    });
    await expect(converted(await converted(trained, {}), { to: "hf" })).rejects.toThrow(/multimodal model.*`config`/);
  });
});
