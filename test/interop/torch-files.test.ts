import path from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { restitch } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { casesOf, fixture } from "./support/fixtures.ts";
import { pythonModule } from "./support/python.ts";

const torch = pythonModule("torch_files.py");
afterAll(torch.close);

function convert(name, format, ...flags) {
  const output = path.join(scratch(), "output");
  restitch("convert", fixture(name).source, output, "--to", format, "--no-sync", ...flags);
  return { path: output };
}

describe("torch.load with weights_only and mmap reads our file", () => {
  test.each([
    "dcp/all-dtypes",
    "dcp/fsdp2-llama-adamw",
    "dcp/mesh-2d-tiles",
    "dcp/odd-keys",
    "dcp/strided-items",
    "hf/llama-sharded",
    "torch-save/all-dtypes",
    "torch-save/lightning",
    "torch-save/tied-state-dict",
    "torch-save/views",
  ])("from %s", async (name) => {
    expect(await torch.call("torch_tensors", convert(name, "torch"))).toEqual(fixture(name).tensors);
  });
});

describe("dcp.load reads our folder", () => {
  test.each([...casesOf("dcp"), "hf/llama-sharded", "torch-save/lightning", "torch-save/views"])(
    "from %s",
    async (name) => {
      expect(await torch.call("dcp_tensors", convert(name, "dcp", "--ranks", 3))).toEqual(fixture(name).tensors);
    },
  );
});

describe("the safetensors library reads our file", () => {
  test.each(["dcp/fsdp2-tp-llama", "dcp/odd-keys", "dcp/strided-items", "hf/bin-sharded", "torch-save/views"])(
    "from %s",
    async (name) => {
      expect(await torch.call("safetensors_tensors", convert(name, "safetensors"))).toEqual(fixture(name).tensors);
    },
  );

  test("with every dtype that the format has", async () => {
    const { complex32, complex128, ...storable } = fixture("dcp/all-dtypes").tensors;
    const file = convert("dcp/all-dtypes", "safetensors", "--exclude", "complex32", "--exclude", "complex128");
    expect(await torch.call("safetensors_tensors", file)).toEqual(storable);
  });
});

describe("Python finds the same values, types and order", () => {
  const original = (name) => ({ path: fixture(name).source });

  test.each(casesOf("torch-save"))("in %s, rewritten", async (name) => {
    const expected = await torch.call("torch_outline", original(name));
    expect(await torch.call("torch_outline", convert(name, "torch"))).toEqual(expected);
  });

  const NESTED = ["dcp/objects", "dcp/odd-keys", "dcp/fsdp2-llama-adamw", "dcp/torch-2.1-sharded-tensor", "dcp/zstd"];

  test.each(NESTED)("in %s, resharded", async (name) => {
    const expected = await torch.call("dcp_outline", original(name));
    expect(await torch.call("dcp_outline", convert(name, "dcp", "--ranks", 3))).toEqual(expected);
  });

  test.each(NESTED)("in %s as a torch file, as after dcp_to_torch_save", async (name) => {
    const expected = await torch.call("dcp_outline", original(name));
    expect(await torch.call("torch_outline", convert(name, "torch"))).toEqual(expected);
  });
});
