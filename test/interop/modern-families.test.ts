// Real Megatron judges the families that have latent attention, shared experts, delta nets or Mamba.
import fs from "node:fs";
import path from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { CONFIGS, NEEDS_CONFIG, VOCABULARY } from "../models/modern-configs.ts";
import { describeTensors } from "../models/support.ts";
import { scratch } from "../support/scratch.ts";
import { distance, fromArgs, withPrintedFlags } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 2e-4;
const WITH_MTP = ["deepseek_v3", "qwen3_next"];

const hf = pythonModule("modern_hf.py");
const megatron = pythonModule("megatron_modern.py");
afterAll(() => Promise.all([hf.close(), megatron.close()]));

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return withPrintedFlags(output, (await convert(source, output, { sync: false, ...options })).warnings);
}

/** `plain` is what transformers saved, and `whole` has any layer for multi-token prediction too. */
async function published(type) {
  const plain = scratch();
  const whole = WITH_MTP.includes(type) ? scratch() : undefined;
  await hf.call("make", { folder: plain, config: CONFIGS[type], with_mtp: whole });
  return { plain, whole: whole ?? plain };
}

function call(name, { output, ...printed }, keywords, more = "") {
  // Megatron wants sequence parallelism beside experts, and ignores it at TP 1. No shell removes the quotes.
  const flags = `${fromArgs({ output, ...printed } as never, VOCABULARY)} --sequence-parallel ${more}`.replaceAll(
    "'",
    "",
  );
  return megatron.call(name, { checkpoint: output, flags, ...keywords }, { ranks: 2 });
}

test.each([
  ["deepseek_v3", { tp: 2 }],
  ["glm4_moe", { ep: 2 }],
  ["qwen2_moe", { tp: 2 }],
  ["phi3", { tp: 2 }],
  ["gpt_oss", { tp: 2, ep: 2, to: "megatron-torch" }],
  ["qwen3_next", { tp: 2, to: "megatron-torch" }],
  ["qwen3_5_text", { tp: 2 }],
  ["qwen3_5_moe_text", { ep: 2 }],
  ["nemotron_h", { tp: 2 }],
  ["qwen3", { tp: 2 }],
])("%s with %j has transformers' logits in Megatron, and again after export", async (type, layout) => {
  const { plain, whole } = await published(type);
  const imported = await converted(whole, { to: "megatron", ...layout });
  const { tokens, logits } = await call("logits", imported, {});
  const wanted = await hf.call("logits", { folder: plain, tokens });
  const unpadded = logits.flat().flatMap((row) => row.slice(0, VOCABULARY));
  expect(distance(unpadded, wanted)).toBeLessThan(TOLERANCE);

  // As after training, when the args are all that describes the model.
  if (!NEEDS_CONFIG.includes(type)) fs.rmSync(path.join(imported.output, "release/config.json"));
  expect(await describeTensors((await converted(imported.output, { to: "hf" })).output)).toEqual(
    await describeTensors(whole),
  );
  const exclude = whole === plain ? undefined : ["mtp.*"];
  const { output } = await converted(imported.output, { to: "hf", exclude });
  expect(distance(await hf.call("logits", { folder: output, tokens }), wanted)).toBeLessThan(TOLERANCE);
  const release = path.join((await converted(imported.output, { to: "dcp", release: true })).output, "release");
  expect(distance(await hf.call("release_logits", { folder: release, tokens }), wanted)).toBeLessThan(TOLERANCE);
});

describe("a run that Megatron saved, and that is then resharded,", () => {
  async function resharded(type, from, to, steps, more = "") {
    const imported = await converted((await published(type)).whole, { to: "megatron", ...from });
    const folder = scratch();
    const saved = await call("begin", imported, { folder, steps }, `--use-distributed-optimizer ${more}`);
    const moved = { ...(await converted(folder, { to: "megatron", ...to })), modelFlags: imported.modelFlags };
    return { saved, resume: (keywords = {}) => call("resume", moved, { steps, ...keywords }, more) };
  }

  test.each([
    ["deepseek_v3", { ep: 2 }, { tp: 2, ep: 1, dp: 1 }],
    ["qwen3_next", { tp: 2 }, { tp: 1, ep: 2 }],
  ])("goes on with its own losses, but not with zeroed moments: %s from %j to %j", async (type, from, to) => {
    const { saved, resume } = await resharded(type, from, to, 2);
    const resumed = await resume();
    expect(resumed.tensors).toEqual(saved.tensors);
    expect(distance(resumed.losses, saved.losses)).toBeLessThan(TOLERANCE);
    expect(distance((await resume({ zero_moments: true })).losses, saved.losses)).toBeGreaterThan(10 * TOLERANCE);
  });

  const perRank = { to: "megatron-torch", dtype: "bfloat16" };
  test.each([
    ["deepseek_v3", { ...perRank, pp: 2 }, { tp: 2, pp: 1 }],
    ["deepseek_v3", { dtype: "bfloat16", tp: 2 }, { to: "megatron-torch", tp: 1, pp: 2 }],
    ["deepseek_v3", { ...perRank, tp: 2 }, { to: "megatron-torch", tp: 1, pipelineLayout: "Ett|mL" }],
    ["nemotron_h", { dtype: "bfloat16", pp: 2 }, { to: "megatron-torch", tp: 2, pp: 1 }],
    ["nemotron_h", { ...perRank, tp: 2 }, { tp: 1, pp: 2 }],
  ])("has every master and moment: %s from %j to %j", async (type, from, to) => {
    const { saved, resume } = await resharded(type, from, to, 0, "--bf16");
    expect((await resume()).tensors).toEqual(saved.tensors);
  });
});
