// A cast must not turn a finite value into infinity, unless that is asked for.
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { parseSafetensors, refusal, saveSafetensors, tensorOf } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const matrix = (...values) => tensorOf(Float32Array.of(...values), [1, values.length]);

async function job(tensors, files = {}) {
  const folder = scratch();
  const source = path.join(folder, "source");
  await saveSafetensors(path.join(source, "model.safetensors"), tensors);
  for (const [name, json] of Object.entries(files)) fs.writeFileSync(path.join(source, name), JSON.stringify(json));
  return { source, output: path.join(folder, "out.safetensors") };
}

const lora = { peft_type: "LORA", r: 1, lora_alpha: 1 };
const fp8 = { quantization_config: { quant_method: "fp8", weight_block_size: [128, 128] } };

test.each([
  ["a weight", { "w.weight": matrix(1, 70000) }, {}, { dtype: "float16" }],
  ["a rule's cast", { "w.weight": matrix(1, 70000) }, {}, { rules: [{ cast: "w.weight", dtype: "float16" }] }],
  [
    "a merged weight",
    { "w.base_layer.weight": matrix(1, 60000), "w.lora_A.weight": matrix(0, 100), "w.lora_B.weight": matrix(100) },
    { "adapter_config.json": lora },
    { dtype: "float16", mergeLora: true },
  ],
  [
    "a dequantized weight",
    { "w.weight": tensorOf(Uint8Array.of(0x02, 0x7e), [1, 2], "float8_e4m3fn"), "w.weight_scale_inv": matrix(256) },
    { "config.json": fp8 },
    { dtype: "float16", dequantize: true },
  ],
])("%s that overflows is refused, or with `allow` has torch's bits", async (_, tensors, files, options) => {
  const { source, output } = await job(tensors, files);
  const error = await refusal(convert(source, output, options));
  expect(error).toMatchObject({ code: "invalid", tensor: "w.weight" });
  expect(error.message).toMatch(/too large for float16.*allow: \["overflow"\]/);
  expect(fs.readdirSync(path.dirname(output))).toEqual(["source"]);
  const { warnings } = await convert(source, output, { ...options, allow: ["overflow"] });
  expect(warnings.join()).toMatch(/w\.weight.*became infinity/);
  expect(parseSafetensors(output).tensors["w.weight"].data.toString("hex")).toBe("003c007c");
});

test("an infinity that is stored, as in a mask, is no overflow", async () => {
  const { source, output } = await job({ mask: matrix(65504, Number.NEGATIVE_INFINITY) });
  await convert(source, output, { dtype: "float16" });
  expect(parseSafetensors(output).tensors.mask.data.toString("hex")).toBe("ff7b00fc");
});

test("a lazy tensor's cast rounds as torch does", async () => {
  const { source } = await job({ w: matrix(1, 70000) });
  const { data } = await (await open(source)).tensor("w").cast("float16").read();
  expect([...data]).toEqual([0x3c00, 0x7c00]);
});
