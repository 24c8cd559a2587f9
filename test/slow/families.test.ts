import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { modelOfConfig } from "../../src/models/config.ts";
import { shapesOf } from "../../src/models/translate.ts";
import { describeTensors, fixturePath, readJson, readTensors, sourceOf, writeTensors } from "../models/support.ts";
import { copyOfFixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const PAIRS = ["gpt2", "llama", "mixtral", "qwen2", "qwen3-moe"].map((name) => `megatron/hf-pair-${name}`);

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return { output, ...(await convert(source, output, { sync: false, ...options })) };
}

async function refused(source, options, message) {
  const folder = scratch();
  await expect(convert(source, path.join(folder, "out"), options)).rejects.toThrow(message);
  expect(fs.readdirSync(folder)).toEqual([]);
}

function folderWith(config) {
  const folder = scratch();
  fs.writeFileSync(path.join(folder, "config.json"), JSON.stringify(config));
  return folder;
}

const SMALL = {
  num_hidden_layers: 1,
  hidden_size: 8,
  num_attention_heads: 2,
  num_key_value_heads: 2,
  intermediate_size: 6,
  vocab_size: 101,
};
const LLAMA = { ...SMALL, model_type: "llama" };
const MOE = { ...SMALL, model_type: "mixtral", num_local_experts: 2 };

/** A model folder in which every element has a value of its own. */
function model(config, change = (tensors) => tensors, naming: "hf" | "torchtitan" = "hf") {
  const folder = folderWith(config);
  const tensors = Object.fromEntries(
    Array.from(shapesOf(modelOfConfig(config, ""), naming), ([name, shape]) => [name, [shape]]),
  );
  writeTensors(path.join(folder, "model.safetensors"), change(tensors));
  return folder;
}

describe("Megatron to Hugging Face", () => {
  test.each([...PAIRS, "megatron/nemo2-llama"])("%s gives its twin, with or without a config", async (name) => {
    const twin = fixturePath(name, "hf");
    const expected = modelOfConfig(readJson(twin, "config.json"), "");
    for (const config of [undefined, twin]) {
      const { output } = await converted(sourceOf(name), { to: "hf", config });
      expect(await describeTensors(output)).toEqual(await describeTensors(twin));
      const written = modelOfConfig(readJson(output, "config.json"), "");
      expect(written.family.modelType).toBe(expected.family.modelType);
      expect(written.architecture).toEqual(expected.architecture);
    }
  });

  const source = sourceOf("megatron/hf-pair-llama");
  const config = readJson(fixturePath("megatron/hf-pair-llama/hf/config.json"));

  test("floats stay floats in the config", async () => {
    const { output } = await converted(source, { to: "hf" });
    expect(fs.readFileSync(path.join(output, "config.json"), "utf8")).toContain('"rope_theta": 10000.0,');
  });

  test("the logical names export from any container, given args or a config", async () => {
    const twin = await describeTensors(fixturePath("megatron/hf-pair-llama/hf"));
    const dcp = await converted(source, { to: "dcp" });
    expect(await describeTensors((await converted(dcp.output, { to: "hf", weightsOnly: true })).output)).toEqual(twin);
    const flat = await converted(source, { to: "safetensors" });
    await refused(flat.output, { to: "hf" }, /no args to describe the model. Pass `config`/);
    expect(
      await describeTensors((await converted(flat.output, { to: "hf", config: folderWith(config) })).output),
    ).toEqual(twin);
  });

  test.each([
    [{ rope_parameters: { rope_theta: 5e5 } }, /different models \(rope.base: 10000 against 500000\)/],
    [{ num_attention_heads: 4, num_key_value_heads: 2, head_dim: 8 }, /heads: 8 against 4/],
    [{ vocab_size: 40 }, /vocabulary should be 40, and args.vocab_size is 45/],
    [{ vocab_size: 100 }, /the embedding has 64 rows/],
    [{ model_type: "gemma" }, /"gemma" is none of the known families.*`rules`/],
  ])("a config with %j is refused", (change, message) =>
    refused(source, { to: "hf", config: folderWith({ ...config, ...change }) }, message),
  );

  test("args can be set aside", async () => {
    const other = folderWith({ ...config, rms_norm_eps: 1e-6 });
    const { output } = await converted(source, { to: "hf", config: other, exclude: ["args"] });
    expect(readJson(output, "config.json").rms_norm_eps).toBe(1e-6);
  });

  test("a missing tensor is named", () =>
    refused(
      source,
      { to: "hf", exclude: ["output_layer.weight"] },
      /"output_layer.weight": this llama model needs it/,
    ));

  test("rules may take the place of a family", async () => {
    const { output } = await converted(source, {
      to: "hf",
      include: ["embedding.*"],
      rules: [{ rename: "*", to: "table" }],
    });
    expect(Object.keys(await describeTensors(output))).toEqual(["table"]);
  });

  test.each([
    ["llama.LlamaConfig", "baichuan.Baichuan2Config", /nemo_config is "Baichuan2Config"/],
    ["llama.LlamaConfig", "llama.Llama31Config", /scale_factor is null/],
    [
      "  vocab_size",
      "  activation_func: {_target_: torch.nn.functional.relu}\n  vocab_size",
      /nemo_activation is "relu"/,
    ],
    ["  vocab_size", "  scale_factor: 8\n  old_context_len: 4096\n  vocab_size", /old_context_len is 4096/],
  ])("NeMo's %s as %j is refused", async (before, after, message) => {
    const copy = path.join(scratch(), "nemo");
    fs.cpSync(sourceOf("megatron/nemo2-llama"), copy, { recursive: true });
    const file = path.join(copy, "context/model.yaml");
    fs.writeFileSync(file, fs.readFileSync(file, "utf8").replace(before, after));
    await refused(copy, { to: "hf" }, message);
  });
});

describe("Hugging Face to Megatron", () => {
  const localName = (name) =>
    name
      .replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
      .replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.");
  const options = { to: "torch", names: "megatron" };

  test.each(PAIRS)("the twin of %s gives its tensors", async (name) => {
    const expected = Object.fromEntries(
      Object.entries(await describeTensors(sourceOf(name))).map(([key, value]) => [localName(key), value]),
    );
    const { output } = await converted(fixturePath(name, "hf"), options);
    const rules = [
      {
        pad: "{embedding.word_embeddings,output_layer}.weight",
        length: expected["embedding.word_embeddings.weight"].shape[0],
      },
    ];
    expect(await describeTensors((await converted(output, { to: "torch", rules })).output)).toEqual(expected);
  });

  test.each(["gpt2-tied", "llama-gqa", "mixtral", "qwen3", "qwen3-moe"])(
    "hf/%s comes back from its args alone",
    async (name) => {
      const there = await converted(sourceOf(`hf/${name}`), options);
      const { output } = await converted(there.output, { to: "hf" });
      expect(await describeTensors(output)).toEqual(await describeTensors(sourceOf(`hf/${name}`)));
    },
  );

  test("a misspelt expert is named, whatever the target", async () => {
    const [right, wrong] = ["w3", "w4"].map((name) => `model.layers.0.block_sparse_moe.experts.1.${name}.weight`);
    const source = model(MOE, ({ [right]: tensor, ...rest }) => ({ ...rest, [wrong]: tensor }));
    for (const target of [options, { to: "hf" }, { to: "dcp", release: true }]) {
      await refused(source, target, /experts\.1\.w[34]\.weight"/);
    }
  });

  test("a tensor of the wrong shape is named", () =>
    refused(
      model(LLAMA, (tensors) => ({ ...tensors, "model.norm.weight": [[9]] })),
      options,
      /"model.norm.weight": its shape is \[9\]/,
    ));

  test("the two norms of a layer are not swapped", async () => {
    const source = model(LLAMA);
    const [before, after] = await Promise.all([source, (await converted(source, options)).output].map(readTensors));
    expect(after["decoder.layers.0.input_layernorm.weight"]).toEqual(before["model.layers.0.input_layernorm.weight"]);
    expect(after["decoder.layers.0.pre_mlp_layernorm.weight"]).toEqual(
      before["model.layers.0.post_attention_layernorm.weight"],
    );
  });

  test("a head that the config ties must equal the embedding", () =>
    refused(
      model({ ...LLAMA, tie_word_embeddings: true }),
      options,
      /"lm_head.weight": it and "model.embed_tokens.weight" are to be one/,
    ));

  test("the first GPT-2 files, with bare names and stored masks, convert", async () => {
    const config = { model_type: "gpt2", n_layer: 1, n_embd: 4, n_head: 2, n_positions: 3, vocab_size: 5 };
    const bare = ({ "lm_head.weight": _, ...tensors }) => ({
      ...Object.fromEntries(Object.entries(tensors).map(([name, it]) => [name.replace("transformer.", ""), it])),
      "h.0.attn.bias": [[1, 1, 3, 3]],
    });
    const { output, omitted } = await converted(model(config, bare), options);
    expect(omitted.filter(({ kind }) => kind === "tensor").map(({ name }) => name)).toEqual([
      "transformer.h.0.attn.bias",
    ]);
    expect((await open(output)).tensors.size).toBe(16);
  });

  test("the config's dropout is stored and advised", async () => {
    const { output, warnings } = await converted(model({ ...LLAMA, attention_dropout: 0.25 }), options);
    expect((await open(output)).get("args")).toMatchObject({ attention_dropout: 0.25, hidden_dropout: 0 });
    expect(warnings.join()).toContain("--attention-dropout 0.25 --hidden-dropout 0");
  });

  test("a run's own args outlast a trip through Hugging Face's names", async () => {
    const source = sourceOf("megatron/torch-dp2");
    const there = await converted(source, { to: "dcp", names: "hf" });
    const { output, warnings } = await converted(there.output, { to: "megatron" });
    const { tokenizer_type, hidden_dropout } = (await open(source)).get("args") as Record<string, unknown>;
    expect((await open(output)).get("args")).toMatchObject({
      consumed_train_samples: 24,
      tokenizer_type,
      hidden_dropout,
    });
    expect(warnings.join()).not.toContain("tokenizer_type");
  });

  test("flags that Megatron does not restore are printed", async () => {
    const { warnings } = await converted(sourceOf("hf/qwen3"), options);
    expect(warnings.join()).toContain("--norm-epsilon 0.000001 --qk-layernorm");
  });

  test("so are those of a NeMo model, and what no flag can say is refused", async () => {
    const source = copyOfFixture("megatron/nemo2-llama");
    const file = path.join(source, "context/model.yaml");
    const scaled = `${fs.readFileSync(file, "utf8")}  scale_factor: 32.0\n`;
    fs.writeFileSync(file, scaled);
    expect((await converted(source, options)).warnings.join()).toContain("--use-rope-scaling --rope-scaling-factor 32");
    fs.writeFileSync(file, scaled.replace("LlamaConfig", "GemmaConfig"));
    await refused(source, options, /"GemmaConfig": this affects logits/);
    fs.writeFileSync(file, `${scaled}  old_context_len: 4096\n`);
    await refused(source, { to: "megatron" }, /old_context_len is 4096: this affects logits.*architecture/);
    await converted(source, { to: "megatron", allow: ["architecture"] });
  });

  test("a config that Megatron cannot follow is refused", () =>
    refused(
      model({ ...LLAMA, rope_scaling: { rope_type: "dynamic", factor: 4 } }),
      options,
      /rope_scaling.rope_type is "dynamic": this affects logits/,
    ));
});

describe("experts", () => {
  test.each(["dcp/fsdp2-qwen3-moe-fused", "dcp/fsdp2-qwen3-tied"])("%s gives its twin", async (name) => {
    const twin = sourceOf(readJson(fixturePath(name, "expected.json")).sameWeightsAs);
    const { output } = await converted(sourceOf(name), { to: "hf", config: twin });
    expect(await describeTensors(output)).toEqual(await describeTensors(twin));
  });

  test("a release holds them fused, as transformers 5 does, unless told otherwise", async () => {
    const release = { to: "dcp", release: true };
    const { output } = await converted(sourceOf("hf/qwen3-moe"), release);
    expect(await describeTensors(output)).toEqual(await describeTensors(sourceOf("dcp/fsdp2-qwen3-moe-fused")));
    const apart = await converted(sourceOf("hf/qwen3-moe"), { ...release, names: "hf" });
    expect((await open(apart.output)).tensors.has("model.model.layers.0.mlp.experts.3.up_proj.weight")).toBe(true);
  });

  test("the keys decide which form a source has", async () => {
    const apart = sourceOf("hf/mixtral");
    const fused = (await converted(apart, { to: "dcp", release: true })).output;
    expect((await open(fused)).tensor("model.model.layers.1.mlp.experts.gate_up_proj").shape).toEqual([4, 48, 16]);
    for (const target of [{ to: "hf" }, { to: "safetensors", names: "megatron" }]) {
      const [one, other] = await Promise.all(
        [apart, fused].map(async (source) => describeTensors((await converted(source, target)).output)),
      );
      const bare = (tensors) =>
        Object.fromEntries(Object.entries(tensors).map(([name, it]) => [name.replace(/^(model\.)+/, ""), it]));
      expect(bare(other)).toEqual(bare(one));
    }
  });

  test("with no config they stay fused, and the user is told", async () => {
    const { warnings } = await converted(sourceOf("dcp/fsdp2-qwen3-moe-fused"), { to: "hf" });
    expect(warnings.join()).toMatch(/experts were left fused/);
    await refused(sourceOf("dcp/fsdp2-qwen3-moe-fused"), { to: "torch", names: "hf" }, /experts must stay fused/);
  });
});

describe("torchtitan", () => {
  test("queries and keys get the rotary permutation, and values do not", async () => {
    const folder = model(LLAMA, (tensors) => ({ ...tensors, freqs_cis: [[4]] }), "torchtitan");
    const source = path.join(folder, "model.safetensors");
    await refused(source, { to: "hf" }, /Pass `config`/);
    const { output } = await converted(source, { to: "hf", config: folder });
    const [before, after] = await Promise.all([source, output].map(readTensors));
    const rows = (name, order) =>
      order.flatMap((row) => before[`layers.0.attention.${name}.weight`][1].slice(row * 8, row * 8 + 8));
    for (const part of ["q", "k"]) {
      expect(after[`model.layers.0.self_attn.${part}_proj.weight`][1]).toEqual(
        rows(`w${part}`, [0, 2, 1, 3, 4, 6, 5, 7]),
      );
    }
    expect(after["model.layers.0.self_attn.v_proj.weight"]).toEqual(before["layers.0.attention.wv.weight"]);

    const { freqs_cis, ...weights } = before;
    expect(await readTensors((await converted(output, { to: "safetensors", names: "torchtitan" })).output)).toEqual(
      weights,
    );
  });
});

describe("optimizer state", () => {
  test("Megatron's goes to the names that FSDP2 resumes, with a tied head named twice and trained once", async () => {
    const source = sourceOf("megatron/torch-dp2");
    const [before, after] = await Promise.all(
      [source, (await converted(source, { to: "dcp", names: "transformers" })).output].map((it) => open(it)),
    );
    const values = async (tensor) => [...(await tensor.read()).data];
    for (const [from, to] of [
      ["param", "model.*"],
      ["exp_avg", "optimizer.state.*.exp_avg"],
    ]) {
      const fused = before.tensor(`optimizer.state.decoder.layers.1.mlp.linear_fc1.weight.${from}`);
      expect(await values(after.tensor(to.replace("*", "model.layers.1.mlp.up_proj.weight")))).toEqual(
        await values(fused.slice([20, 40])),
      );
    }
    expect(after.tensor("model.lm_head.weight").shape).toEqual([45, 12]);
    const members = after.get("optimizer.param_groups").flatMap(({ params }) => params);
    const weights = [...after.tensors.keys()].filter((name) => name.startsWith("model.model."));
    expect(members.sort()).toEqual(weights.map((name) => name.slice("model.".length)).sort());
  });
});
