import path from "node:path";
import { expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { saveSafetensors, zeros } from "../support/checkpoints.ts";
import { describeTensors, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

test.each([
  ["GPTQ and AWQ", { qweight: "int32", qzeros: "int32", scales: "float16" }],
  ["bitsandbytes", { weight: "uint8", "weight.absmax": "float32", "weight.quant_map": "float32" }],
  ["compressed-tensors", { weight_packed: "int32", weight_scale: "float32", input_scale: "float32" }],
])("--dtype leaves the scales of %s alone, and says so", async (_, quantized) => {
  const kept = Object.fromEntries(Object.entries(quantized).map(([name, dtype]) => [`up.${name}`, dtype]));
  const stored = { ...kept, "up.bias": "float32", "norm.scale": "float32" };
  const [source, output] = ["in", "out"].map((name) => path.join(scratch(), `${name}.safetensors`));
  await saveSafetensors(
    source,
    Object.fromEntries(Object.entries(stored).map(([name, dtype]) => [name, zeros([2, 2], dtype)])),
  );
  const { warnings } = await convert(source, output, { dtype: "bfloat16", sync: false });
  const found = Object.entries(await describeTensors(output)).map(([name, { dtype }]) => [name, dtype]);
  expect(Object.fromEntries(found)).toEqual({ ...kept, "up.bias": "bfloat16", "norm.scale": "bfloat16" });
  expect(warnings.join()).toContain("integer-quantized");
});

test.each([
  ["per-rank/fsdp2-ws4-tied", "megatron", "optimizer.state.decoder.final_layernorm.weight.param"],
  ["deepspeed/trainer_zero3", "deepspeed", "model.model.norm.weight"],
] as const)("--dtype keeps the float32 weights of %s as the masters of %s", async (name, to, master) => {
  const { source, tensors } = fixture(name);
  const output = path.join(scratch(), "out");
  await convert(source, output, { to, dtype: "bfloat16", sync: false });
  expect((await describeTensors(output))[master]).toEqual(tensors["model.model.norm.weight"]);
});
