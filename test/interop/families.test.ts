// Megatron-Core, transformers and FSDP2 compute the same from a model, whichever of them it came from.
import fs from "node:fs";
import path from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { describeTensors, sourceOf } from "../models/support.ts";
import { scratch } from "../support/scratch.ts";
import { distance, fromArgs, withPrintedFlags } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 1e-4;
const VOCABULARY = 101;

const hf = pythonModule("families_hf.py");
const megatron = pythonModule("families_megatron.py");
afterAll(() => Promise.all([hf.close(), megatron.close()]));

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return withPrintedFlags(output, (await convert(source, output, { sync: false, ...options })).warnings);
}

async function megatronLogits(imported, tp, vocabulary = VOCABULARY) {
  const keywords = { checkpoint: imported.output, flags: fromArgs(imported, vocabulary) };
  const { tokens, logits } = await megatron.call("logits", keywords, { ranks: tp });
  return { tokens, logits: logits.flat().flatMap((row) => row.slice(0, vocabulary)) };
}

const SIZES = {
  num_hidden_layers: 2,
  hidden_size: 16,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  head_dim: 8,
  intermediate_size: 20,
  vocab_size: VOCABULARY,
};
const EXPERTS = { num_experts_per_tok: 2, num_local_experts: 4 };
const LLAMA3 = {
  rope_type: "llama3",
  factor: 32,
  low_freq_factor: 1,
  high_freq_factor: 4,
  original_max_position_embeddings: 8192,
};
// biome-ignore format: a table
const MODELS = {
  "Llama 3 with rope scaling": { ...SIZES, model_type: "llama", rope_parameters: { ...LLAMA3, rope_theta: 5e3 }, max_position_embeddings: 16384 },
  "Llama with biases and linear scaling": { ...SIZES, model_type: "llama", attention_bias: true, mlp_bias: true, rope_scaling: { rope_type: "linear", factor: 2 } },
  "Mistral with a window": { ...SIZES, model_type: "mistral", sliding_window: 3 },
  "Qwen2 with a window in one layer": { ...SIZES, model_type: "qwen2", use_sliding_window: true, sliding_window: 3, max_window_layers: 1 },
  "Qwen3, tied": { ...SIZES, model_type: "qwen3", tie_word_embeddings: true, rms_norm_eps: 0.01 },
  Mixtral: { ...SIZES, ...EXPERTS, model_type: "mixtral" },
  "Qwen3-MoE with a dense layer": { ...SIZES, ...EXPERTS, model_type: "qwen3_moe", moe_intermediate_size: 6, mlp_only_layers: [0] },
  "GPT-2 with tanh GELU": { model_type: "gpt2", n_layer: 2, n_embd: 16, n_head: 4, n_positions: 16, vocab_size: VOCABULARY },
};

async function published(config) {
  const folder = scratch();
  await hf.call("make", { folder, config });
  return folder;
}

test.each(Object.entries(MODELS))("%s has the same logits everywhere", async (_, config) => {
  const folder = await published(config);
  const uncut = await converted(folder, { to: "megatron-torch", spec: "local" });
  const { tokens, logits } = await megatronLogits(uncut, 1);
  const wanted = await hf.call("logits", { folder, tokens });
  expect(distance(logits, wanted)).toBeLessThan(TOLERANCE);
  const cut = await converted(folder, { to: "megatron", spec: "local", tp: 2 });
  expect(distance((await megatronLogits(cut, 2)).logits, wanted)).toBeLessThan(TOLERANCE);

  // As after training, when the args are all that describes the model.
  fs.rmSync(path.join(cut.output, "release/config.json"));
  const { output } = await converted(cut.output, { to: "hf" });
  expect(await describeTensors(output)).toEqual(await describeTensors(folder));
  expect(distance(await hf.call("logits", { folder: output, tokens }), wanted)).toBeLessThan(TOLERANCE);
  const release = path.join((await converted(cut.output, { to: "dcp", release: true })).output, "release");
  expect(distance(await hf.call("release_logits", { folder: release, tokens }), wanted)).toBeLessThan(TOLERANCE);
});

test.each([
  ["Llama 3 with rope scaling", (flags) => flags.replace("--use-rope-scaling", "")],
  ["Mistral with a window", (flags) => flags.replace("--window-size 2,0", "--window-size 3,0")],
  ["GPT-2 with tanh GELU", (flags) => `${flags} --no-bias-gelu-fusion`],
])("%s is told from its near miss", async (name, spoil) => {
  const folder = await published(MODELS[name]);
  const imported = await converted(folder, { to: "megatron", spec: "local" });
  const { tokens, logits } = await megatronLogits({ ...imported, modelFlags: spoil(imported.modelFlags) }, 1);
  expect(distance(logits, await hf.call("logits", { folder, tokens }))).toBeGreaterThan(2 * TOLERANCE);
});

test("a NeMo 2 model has the same logits in Megatron at TP 2 and in transformers", async () => {
  const source = sourceOf("megatron/nemo2-llama");
  const { output: folder } = await converted(source, { to: "hf" });
  const { vocab_size } = JSON.parse(fs.readFileSync(path.join(folder, "config.json"), "utf8"));
  const imported = await converted(source, { to: "megatron", spec: "local", tp: 2 });
  const { tokens, logits } = await megatronLogits(imported, 2, vocab_size);
  expect(distance(logits, await hf.call("logits", { folder, tokens }))).toBeLessThan(TOLERANCE);
});

test("a Llama under torchtitan's names has the same logits in transformers", async () => {
  const [folder, config] = [scratch(), scratch()];
  const tokens = [[5, 1, 7, 7, 2, 9]];
  const sizes = { heads: 2, groups: 1, size: 4, hidden: 8, ffn: 6, vocabulary: 11 };
  const wanted = await hf.call("make_reference_llama", { folder, tokens, ...sizes });
  const fields = { model_type: "llama", num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 1 };
  fs.writeFileSync(
    path.join(config, "config.json"),
    JSON.stringify({ ...fields, hidden_size: 8, intermediate_size: 6, vocab_size: 11 }),
  );
  const { output } = await converted(folder, { to: "hf", config });
  expect(distance(await hf.call("logits", { folder: output, tokens }), wanted)).toBeLessThan(TOLERANCE);
});

describe("training goes on with the same losses", () => {
  const steps = 3;
  const UNPADDED = 128;
  const CONSTANT = "--lr-decay-style constant";
  const MODEL = `--num-layers 2 --hidden-size 16 --ffn-hidden-size 20 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --vocab-size ${UNPADDED} --make-vocab-size-divisible-by 8 ${CONSTANT}`;
  const MOE = "--num-experts 4 --moe-router-load-balancing-type none --untie-embeddings-and-output-weights";
  const batches = () => megatron.call("batches", { count: 2 * steps, vocabulary: UNPADDED });

  test.each([
    ["tied Qwen2 at TP 2", "--add-qkv-bias --tensor-model-parallel-size 2 --use-distributed-optimizer"],
    ["Mixtral at EP 2", `${MOE} --expert-model-parallel-size 2 --ckpt-format torch`],
  ])("from Megatron to FSDP2, for a %s, but not with zeroed moments", async (_, layout) => {
    const run = scratch();
    const wanted = await megatron.call("begin", { folder: run, flags: `${MODEL} ${layout}`, steps }, { ranks: 2 });
    const { output: folder } = await converted(run, { to: "dcp", names: "transformers" });
    const keywords = { folder, batches: (await batches()).slice(steps) };
    expect(distance(await hf.call("resume_fsdp", keywords, { ranks: 3 }), wanted)).toBeLessThan(TOLERANCE);
    const strayed = await hf.call("resume_fsdp", { ...keywords, zero_moments: true }, { ranks: 1 });
    expect(distance(strayed, wanted)).toBeGreaterThan(10 * TOLERANCE);
  });

  test.each([
    ["one rate", null],
    ["a rate for the embedding", 0.05],
  ])("from FSDP2 with %s to Megatron, but not with zeroed moments", async (_, embedding_rate) => {
    const folder = scratch();
    const all = await batches();
    const config = { ...MODELS["Qwen3, tied"], vocab_size: UNPADDED };
    const keywords = { folder, config, before: all.slice(0, steps), after: all.slice(steps), embedding_rate };
    const wanted = await hf.call("begin_fsdp", keywords, { ranks: 2 });
    const imported = await converted(folder, { to: "megatron", spec: "local" });
    const flags = `${fromArgs(imported, UNPADDED)} ${CONSTANT}`;
    const resumed = { checkpoint: imported.output, flags, steps };
    expect(distance(await megatron.call("resume", resumed, { ranks: 2 }), wanted)).toBeLessThan(TOLERANCE);
    const strayed = await megatron.call("resume", { ...resumed, zero_moments: true }, { ranks: 1 });
    expect(distance(strayed, wanted)).toBeGreaterThan(10 * TOLERANCE);
  });
});
