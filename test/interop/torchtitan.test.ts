// Real torchtitan loads what we write for it, computes transformers' logits, and trains on as the original run did.
import fs from "node:fs";
import path from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { CONFIGS } from "../models/modern-configs.ts";
import { describeTensors } from "../models/support.ts";
import { scratch } from "../support/scratch.ts";
import { distance, fromArgs, withPrintedFlags } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 1e-4;
/** Megatron does not pad it, even at TP 2. */
const VOCABULARY = 256;
const STEPS = 3;
/** That of the runs under FSDP2. torchtitan takes its rate from its own config. */
const rate = 0.02;

const hf = pythonModule("modern_hf.py");
const titan = pythonModule("torchtitan_judge.py", { overlay: "torchtitan" });
const megatron = pythonModule("families_megatron.py");
afterAll(() => Promise.all([hf.close(), titan.close(), megatron.close()]));

const COMMON = {
  vocab_size: VOCABULARY,
  rope_parameters: { rope_type: "default", rope_theta: 500 },
  rms_norm_eps: 1e-6,
};
const QWEN = { ...CONFIGS.qwen3, ...COMMON };
const DEEPSEEK = { ...CONFIGS.deepseek_v3, ...COMMON, num_nextn_predict_layers: 0 };
// biome-ignore format: a table
const MODELS = {
  Llama: { ...QWEN, model_type: "llama", head_dim: 4, rms_norm_eps: 1e-5 },
  "Qwen3, tied": { ...QWEN, tie_word_embeddings: true },
  "Qwen3-MoE": { ...QWEN, model_type: "qwen3_moe", num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 6, norm_topk_prob: true },
  "DeepSeek-V3": DEEPSEEK,
};

async function forTorchtitan(source, output = path.join(scratch(), "weights")) {
  await convert(source, output, { to: "dcp", names: "torchtitan-0.4", sync: false });
  return output;
}

/** A run's folder, whose one step is `source`. */
async function asRun(source) {
  const folder = scratch();
  await forTorchtitan(source, path.join(folder, `step-${STEPS}`));
  return folder;
}

test.each(Object.entries({ ...MODELS, "DeepSeek-V3 with no query rank": { ...DEEPSEEK, q_lora_rank: null } }))(
  "%s has transformers' logits in torchtitan",
  async (_, config) => {
    const [folder, tokens] = [scratch(), [[5, 1, 127, 7, 7, 2, 90, 33]]];
    await hf.call("make", { folder, config });
    const found = await titan.call("logits", { weights: await forTorchtitan(folder), config, tokens }, { ranks: 1 });
    expect(distance(found, await hf.call("logits", { folder, tokens }))).toBeLessThan(TOLERANCE);
  },
);

test("a layer for multi-token prediction is loaded, and comes back from what torchtitan saves", async () => {
  const [whole, saved, output] = [scratch(), scratch(), scratch()];
  const config = { ...DEEPSEEK, num_nextn_predict_layers: 1 };
  await hf.call("make", { folder: scratch(), config, with_mtp: whole });
  await titan.call("save_again", { weights: await forTorchtitan(whole), config, folder: saved }, { ranks: 2 });
  await convert(path.join(saved, "step-1"), output, { to: "hf", config: whole, sync: false });
  expect(await describeTensors(output)).toEqual(await describeTensors(whole));
});

describe("training goes on with the same losses, but not with zeroed moments,", () => {
  async function batches() {
    const all = await megatron.call("batches", { count: 2 * STEPS, vocabulary: VOCABULARY });
    return { before: all.slice(0, STEPS), after: all.slice(STEPS) };
  }

  async function expectResumed(keywords, wanted) {
    const resumed = await titan.call("resume", { rate, ...keywords }, { ranks: 2 });
    expect(resumed.step).toBe(STEPS);
    expect(distance(resumed.losses, wanted)).toBeLessThan(TOLERANCE);
    const strayed = await titan.call("resume", { rate, ...keywords, zero_moments: true }, { ranks: 1 });
    expect(distance(strayed.losses, wanted)).toBeGreaterThan(10 * TOLERANCE);
  }

  test.each(Object.entries(MODELS))("from transformers under FSDP2 to torchtitan: %s", async (_, config) => {
    const [folder, { before, after }] = [scratch(), await batches()];
    const wanted = await hf.call("begin_fsdp", { folder, config, before, after }, { ranks: 1 });
    await expectResumed({ folder: await asRun(folder), config, batches: after }, wanted);
  });

  test("from torchtitan to Megatron, and back", async () => {
    const [folder, output, { before, after }] = [scratch(), scratch(), await batches()];
    const config = MODELS.Llama;
    const wanted = await titan.call("begin", { folder, config, rate, before, after }, { ranks: 2 });
    const described = scratch();
    fs.writeFileSync(path.join(described, "config.json"), JSON.stringify(config));
    const options = { to: "megatron", config: described, spec: "local", tp: 2, sync: false } as const;
    const imported = withPrintedFlags(
      output,
      (await convert(path.join(folder, `step-${STEPS}`), output, options)).warnings,
    );
    const flags = `${fromArgs(imported, VOCABULARY)} --lr-decay-style constant`;
    const found = await megatron.call("resume", { checkpoint: output, flags, steps: STEPS }, { ranks: 2 });
    expect(distance(found, wanted)).toBeLessThan(TOLERANCE);
    await expectResumed({ folder: await asRun(output), config, batches: after }, wanted);
  });
});
