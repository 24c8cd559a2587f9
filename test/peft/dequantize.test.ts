import fs from "node:fs";
import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { floats, folderOf, fresh, valuesIn } from "./support.ts";

/** Codes of float8_e4m3fn, with their values. */
const CODES = [0x38, 0x40, 0xc4, 0x7e, 0x01];
const VALUES = [1, 2, -3, 448, 2 ** -9];
const float8 = (shape) => ({
  dtype: "F8_E4M3",
  shape,
  data: Uint8Array.from(floats(shape, (at) => CODES[at % 5]).data),
});
const scales = (shape) => floats(shape, (index) => 0.1 * (index + 1));
const configText = (quantization) =>
  `{\n "dtype": "bfloat16",\n "quantization_config": ${JSON.stringify(quantization)},\n "rope_theta": 10000.0\n}`;
const BLOCKS = { quant_method: "fp8", weight_block_size: [128, 128] };
const model = (tensors, quantization: object = BLOCKS) =>
  folderOf("model.safetensors", tensors, { "config.json": configText(quantization) });
const blocked = { "a.weight": float8([130, 130]), "a.weight_scale_inv": scales([2, 2]) };

async function dequantized(source, options = {}) {
  const output = fresh();
  await convert(source, output, { to: "hf", dequantize: true, sync: false, ...options });
  return output;
}

const inBlocks = (at) => 2 * Number(at >= 128 * 130) + Number(at % 130 >= 128);

test.each([
  ["blocks from the config", [130, 130], [2, 2], BLOCKS, inBlocks],
  ["rows", [3, 7], [3, 1], { quant_method: "compressed-tensors" }, (at) => Math.floor(at / 7)],
  ["the whole tensor", [3, 7], [], { quant_method: "fp8" }, () => 0],
  ["fused experts", [2, 4, 3], [2, 2, 1], { weight_block_size: [2, 3] }, (at) => Math.floor(at / 6)],
])("scales for %s are applied", async (_, shape, grid, quantization, scaleAt) => {
  const source = model({ "a.weight": float8(shape), "a.weight_scale_inv": scales(grid) }, quantization);
  const factors = scales(grid).data;
  const expected = floats(shape, (at) => VALUES[at % 5] * factors[scaleAt(at)]).data;
  expect(await valuesIn(await dequantized(source, { dtype: "float32" }))).toEqual({ "a.weight": [...expected] });
});

test("the result has the config's dtype, and a config that no longer says it is quantized", async () => {
  const output = await dequantized(model({ ...blocked, "a.input_scale": scales([]) }));
  expect([...(await open(output)).tensors].map(([name, { dtype }]) => [name, dtype])).toEqual([
    ["a.weight", "bfloat16"],
  ]);
  expect(fs.readFileSync(`${output}/config.json`, "utf8")).toBe('{\n "dtype": "bfloat16",\n "rope_theta": 10000.0\n}');
});

test.each([
  [blocked, { quant_method: "fp8" }, /nothing says how large a block is/],
  [blocked, { weight_block_size: [64, 64] }, /blocks of \[64, 64\]/],
  [blocked, { quant_method: "awq" }, /quantized by awq/],
  [{ ...blocked, "a.weight_zero_point": scales([2, 2]) }, BLOCKS, /weight_zero_point/],
  [{ ...blocked, "b.weight": float8([2, 2]) }, BLOCKS, /"b.weight".*no scale/],
])("case %# is refused", async (tensors, quantization, message) => {
  await expect(dequantized(model(tensors, quantization))).rejects.toThrow(message);
});

test.each([
  ["gpt-oss", "up_proj_blocks", [1, 2, 1, 16], "up_proj_scales", [1, 2, 1], "up_proj", [1, 32, 2], [0.5, -2, 1, 3]],
  ["compressed-tensors", "weight_packed", [2, 16], "weight_scale", [2, 1], "weight", [2, 32], [0.5, 1, 0.5, 1]],
])(
  "MXFP4 from %s gets the name and layout of an unquantized weight",
  async (method, codes, packed, exponents, grid, name, shape, first) => {
    const tensors = {
      [`a.${codes}`]: { dtype: "U8", shape: packed, data: new Uint8Array(32).fill(0x21).fill(0x3a, 16) },
      [`a.${exponents}`]: { dtype: "U8", shape: grid, data: Uint8Array.of(127, 128) },
    };
    const quantization = { quant_method: method === "gpt-oss" ? "mxfp4" : method };
    const output = await dequantized(model(tensors, quantization), { dtype: "float32" });
    expect([...(await open(output)).tensors].map(([key, it]) => [key, it.shape])).toEqual([[`a.${name}`, shape]]);
    expect((await valuesIn(output))[`a.${name}`].slice(0, 4)).toEqual(first);
    const lone = model({ [`a.${codes}`]: tensors[`a.${codes}`] }, quantization);
    await expect(dequantized(lone)).rejects.toThrow(/lacks its other half/);
  },
);

test("scales travel with their weights", async () => {
  const output = fresh("a.safetensors");
  await convert(model(blocked), output, { include: ["*.weight"] });
  expect(Object.keys(await valuesIn(output)).sort()).toEqual(Object.keys(blocked));
});
