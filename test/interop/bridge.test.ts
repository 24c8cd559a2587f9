// Real Megatron-Bridge judges the families that only it can build. Those with a tower get text around an image.
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { CONFIGS, VISION_CONFIGS } from "../models/modern-configs.ts";
import { describeTensors } from "../models/support.ts";
import { scratch } from "../support/scratch.ts";
import { distance } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 2e-4;
const STEPS = 2;
const VOCABULARY = 100;
const TEXT_CONFIGS = {
  // Bridge gives five layers in six a window, whatever the config lists.
  gemma3_text: { ...CONFIGS.gemma3_text, vocab_size: VOCABULARY, num_hidden_layers: 6, layer_types: undefined },
  olmoe: { ...CONFIGS.olmoe, vocab_size: VOCABULARY },
};

const hf = pythonModule("vision_hf.py");
const textHf = pythonModule("modern_hf.py");
const bridge = pythonModule("bridge_judge.py", { overlay: "bridge" });
afterAll(() => Promise.all([hf.close(), textHf.close(), bridge.close()]));

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { sync: false, ...options });
  return output;
}

async function published(type) {
  const folder = scratch();
  await (type in TEXT_CONFIGS ? textHf : hf).call("make", {
    folder,
    config: TEXT_CONFIGS[type] ?? VISION_CONFIGS[type],
  });
  return folder;
}

const inBridge = (name, keywords) => bridge.call(name, keywords, { ranks: 2 });
const inTransformers = async (folder) => (await hf.call("logits", { folder })).flat();

test.each([
  ["qwen3_vl", { tp: 2 }],
  ["qwen3_vl", { pp: 2 }],
  ["qwen3_vl_moe", { ep: 2 }],
  ["qwen3_5", { tp: 2 }],
  ["qwen3_5_moe", { ep: 2 }],
])("an import of %s with %j has transformers' logits in Bridge", async (type, layout) => {
  const base = await published(type);
  const checkpoint = await converted(base, { to: "megatron", ...layout });
  const found = await inBridge("logits", { base, layout, checkpoint });
  expect(distance(found.flat(), await inTransformers(base))).toBeLessThan(TOLERANCE);
});

test.each([
  ["gemma3_text", { tp: 2 }],
  ["olmoe", { ep: 2 }],
])("an import of %s with %j has transformers' logits in Bridge's own modules", async (type, layout) => {
  const base = await published(type);
  const checkpoint = await converted(base, { to: "megatron", allow: ["architecture"], ...layout });
  const found = (await inBridge("logits", { base, layout, checkpoint })).flatMap((row) => row.slice(0, VOCABULARY));
  const wanted = await textHf.call("logits", { folder: base, tokens: await hf.call("text_tokens") });
  expect(distance(found, wanted)).toBeLessThan(TOLERANCE);
});

test.each([...Object.keys(VISION_CONFIGS), "gemma3_text"])(
  "Bridge's own import of %s exports as it was published",
  async (type) => {
    const [base, folder] = [await published(type), scratch()];
    await inBridge("import_weights", { base, layout: { tp: 2 }, folder });
    const exported = await converted(folder, { to: "hf", config: type in TEXT_CONFIGS ? base : undefined });
    expect(await describeTensors(exported)).toEqual(await describeTensors(base));
  },
);

test.each([
  ["qwen3_vl", { tp: 2 }, { tp: 1, pp: 2 }, []],
  ["qwen3_vl", { pp: 2 }, { tp: 2, pp: 1 }, ["vision_model"]],
  ["qwen3_vl_moe", { pp: 2 }, { pp: 1, ep: 2 }, ["vision_model", "vision_projection"]],
  ["qwen3_vl_moe", { ep: 2 }, { ep: 1 }, ["language_model", "vision_model"]],
  ["qwen3_5", { tp: 2 }, { tp: 1, pp: 2 }, []],
  ["qwen3_5_moe", { tp: 2 }, { tp: 1, ep: 2 }, []],
])("Bridge's run of %s exports, and goes on from %j at %j, with %j frozen", async (type, from, to, frozen) => {
  const [base, folder] = [await published(type), scratch()];
  const saved = await inBridge("begin", { base, layout: { ...from, frozen }, folder, steps: STEPS });
  for (const config of [base, undefined]) {
    const exported = await inTransformers(await converted(folder, { to: "hf", config }));
    expect(distance(exported, saved.logits.flat()), `config: ${config}`).toBeLessThan(TOLERANCE);
  }

  const checkpoint = await converted(folder, { to: "megatron", ...to });
  const resume = (more = {}) =>
    inBridge("resume", { base, layout: { ...to, frozen }, checkpoint, steps: STEPS, ...more });
  expect(distance(await resume(), saved.losses)).toBeLessThan(TOLERANCE);
  expect(distance(await resume({ zero_moments: true }), saved.losses)).toBeGreaterThan(10 * TOLERANCE);
});
