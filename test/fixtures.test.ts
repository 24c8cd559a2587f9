import path from "node:path";
import { describe, expect, test } from "vitest";
import { convert, open } from "../src/index.ts";
import { bytesOf, parseSafetensors, refusal } from "./support/checkpoints.ts";
import {
  expectObjects,
  expectTensors,
  expectTensorsAmong,
  fixture,
  fixtureNames,
  pick,
  sha256,
} from "./support/fixtures.ts";
import { expectConversionKeeps, STATE_TARGETS } from "./support/round-trip.ts";
import { scratch } from "./support/scratch.ts";

const SAFETENSORS_DTYPES = {
  BOOL: "bool",
  U8: "uint8",
  I8: "int8",
  U16: "uint16",
  I16: "int16",
  U32: "uint32",
  I32: "int32",
  U64: "uint64",
  I64: "int64",
  F16: "float16",
  BF16: "bfloat16",
  F32: "float32",
  F64: "float64",
  C64: "complex64",
  F4: "float4_e2m1fn_x2",
  F8_E8M0: "float8_e8m0fnu",
  F8_E4M3: "float8_e4m3fn",
  F8_E4M3FNUZ: "float8_e4m3fnuz",
  F8_E5M2: "float8_e5m2",
  F8_E5M2FNUZ: "float8_e5m2fnuz",
};

function describeSafetensors(file) {
  return Object.fromEntries(
    Object.entries(parseSafetensors(file).tensors).map(([name, { dtype, shape, data }]) => [
      name,
      {
        dtype: SAFETENSORS_DTYPES[dtype],
        // torch counts pairs of 4-bit values.
        shape: dtype === "F4" ? shape.with(-1, shape.at(-1) / 2) : shape,
        sha256: sha256(data),
      },
    ]),
  );
}

/** The bytes of `ranges` of a row-major array. */
function naiveSlice(bytes, shape, [range, ...rest]) {
  if (!range || bytes.length === 0) return bytes;
  const step = bytes.length / shape[0];
  const rows = Array.from({ length: range[1] - range[0] }, (_, row) => (range[0] + row) * step);
  return Buffer.concat(rows.map((at) => naiveSlice(bytes.subarray(at, at + step), shape.slice(1), rest)));
}

/** Reads every tensor whole and in part. */
async function expectView(source, { tensors, objects }, options = {}) {
  await using checkpoint = await open(source, options);
  const seen = [];
  for (const [name, tensor] of checkpoint.tensors) {
    const { dtype, shape, data } = await tensor.read();
    seen.push([name, { dtype, shape, sha256: sha256(data) }]);
    const ranges = shape.map((length) => [Math.floor(length / 3), length - Math.floor(length / 4)]);
    const part = bytesOf((await tensor.slice(...ranges).read()).data);
    if (!part.equals(naiveSlice(bytesOf(data), shape, ranges))) expect.fail(`a slice of ${name} is wrong`);
  }
  (options.raw ? expectTensorsAmong : expectTensors)(Object.fromEntries(seen), tensors);
  expectObjects(checkpoint.objects, objects);
}

describe.each(fixtureNames())("%s", (name) => {
  const { source, tensors, objects, raw } = fixture(name);

  if (raw) test("reads as stored", () => expectView(source, raw, { raw: true }));

  if (name.endsWith("-shifted")) {
    test("gives its weights, and refuses the optimizer state that its producer stored wrongly", async () => {
      const output = path.join(scratch(), "out.safetensors");
      expect((await refusal(convert(source, output))).message).toMatch(/optimizer/i);
      await convert(source, output, { weightsOnly: true, sync: false });
      expectTensors(
        describeSafetensors(output),
        pick(tensors, (key) => !key.startsWith("optimizer.")),
      );
    });
    return;
  }

  test("reads", () => expectView(source, { tensors, objects }));

  test("converts to safetensors", async () => {
    const output = path.join(scratch(), "out.safetensors");
    const storable = pick(tensors, (_, { dtype }) => Object.values(SAFETENSORS_DTYPES).includes(dtype));
    const exclude = Object.keys(tensors).filter((key) => !Object.hasOwn(storable, key));
    await convert(source, output, { exclude, sync: false });
    expectTensors(describeSafetensors(output), storable);
  });
});

// test/slow/ does this for every fixture. Here it is the first of each framework, and all the odd values of torch.save.
const SAMPLES = fixtureNames().filter(
  (name, index, names) => name.startsWith("torch-save/") || path.dirname(name) !== path.dirname(names[index - 1] ?? ""),
);

describe.each(SAMPLES)("%s", (name) => {
  test.each(STATE_TARGETS)("converts to $to", (options) => expectConversionKeeps(name, options));
});
