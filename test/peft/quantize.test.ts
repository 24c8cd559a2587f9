import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { floats, folderOf, fresh, readJson, valuesIn } from "./support.ts";

const LINEAR = "layers.0.up_proj.weight";
const BLOCKS = { quant_method: "fp8", weight_block_size: [2, 2] };
/** The greatest magnitudes of its two blocks are 448 and 7, so that every value can be kept exactly. */
const exact = floats([2, 4], (at) => [448, 1, 7, -0.25, -32, 0, 1, 2][at]);
const model = (tensors = {}, quantization: object = BLOCKS) =>
  folderOf(
    "model.safetensors",
    { [LINEAR]: exact, ...tensors },
    { "config.json": { model_type: "x", quantization_config: quantization } },
  );

async function converted(source, options: object = { quantize: "fp8" }) {
  const output = fresh();
  await convert(source, output, { to: "hf", sync: false, ...options });
  return output;
}

test("linear layers become float8, and the config lists every other matrix that a loader would take for one", async () => {
  const others = ["embed_tokens", "lm_head", "layers.0.mlp.gate"].map((module) => [`${module}.weight`, exact]);
  const output = await converted(
    model({ ...Object.fromEntries(others), "layers.0.o_proj.weight": floats([3, 2], () => 1) }),
  );
  expect(
    [...(await open(output)).tensors].filter(([, { dtype }]) => dtype !== "float32").map(([name]) => name),
  ).toEqual([LINEAR]);
  expect(readJson(output, "config.json").quantization_config).toMatchObject({
    ...BLOCKS,
    modules_to_not_convert: ["lm_head", "layers.0.mlp.gate", "layers.0.o_proj"],
  });
});

test("dequantizing undoes it, and both together keep the config's scheme", async () => {
  const again = await converted(await converted(model()), { dequantize: true, quantize: "fp8" });
  const restored = await converted(again, { dequantize: true, dtype: "float32" });
  expect((await valuesIn(restored))[LINEAR]).toEqual([...exact.data].map((it) => expect.closeTo(it, 5)));
});

test("a block too small to scale becomes zeros, and not NaN", async () => {
  const output = await converted(model({ [LINEAR]: floats([2, 2], (at) => at * 1e-38) }));
  expect((await valuesIn(await converted(output, { dequantize: true, dtype: "float32" })))[LINEAR]).toEqual([
    0, 0, 0, 0,
  ]);
});

test.each([
  [{ [LINEAR]: floats([2, 2], (at) => 1 / at) }, BLOCKS, /up_proj.*Infinity/s],
  [{}, { ...BLOCKS, activation_scheme: "static" }, /activation_scheme = "static"/],
  [{}, { quant_method: "awq" }, /quant_method = "awq"/],
  [{}, { quant_method: "fp8" }, /no linear layer to quantize in blocks of \[128,128\]/],
])("case %# is refused", async (tensors, quantization, message) => {
  await expect(converted(model(tensors, quantization))).rejects.toThrow(message);
});

test("only a Hugging Face folder can say how it is quantized", async () => {
  await expect(convert(model(), fresh("a.safetensors"), { quantize: "fp8" })).rejects.toThrow(
    /means nothing for safetensors/,
  );
});
