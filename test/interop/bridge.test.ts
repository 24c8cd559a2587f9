// Real Megatron-Bridge judges the vision-language families, on text around an image.
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { VISION_CONFIGS } from "../models/modern-configs.ts";
import { describeTensors } from "../models/support.ts";
import { scratch } from "../support/scratch.ts";
import { distance } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 2e-4;
const STEPS = 2;

const hf = pythonModule("vision_hf.py");
const bridge = pythonModule("bridge_judge.py", { overlay: "bridge" });
afterAll(() => Promise.all([hf.close(), bridge.close()]));

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { sync: false, ...options });
  return output;
}

async function published(type) {
  const folder = scratch();
  await hf.call("make", { folder, config: VISION_CONFIGS[type] });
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

test.each(Object.keys(VISION_CONFIGS))("Bridge's own import of %s exports to the published tensors", async (type) => {
  const [base, folder] = [await published(type), scratch()];
  await inBridge("import_weights", { base, layout: { tp: 2 }, folder });
  expect(await describeTensors(await converted(folder, { to: "hf" }))).toEqual(await describeTensors(base));
});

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
