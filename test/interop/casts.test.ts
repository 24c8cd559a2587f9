import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { restitch } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { pythonModule } from "./support/python.ts";

const casts = pythonModule("casts.py");
afterAll(casts.close);

test.each(["bfloat16", "float16", "float32", "float64"])("--dtype %s rounds bit for bit as torch", async (dtype) => {
  const folder = scratch();
  const source = path.join(folder, "source.safetensors");
  const result = path.join(folder, "result.safetensors");
  await casts.call("save_hard_values", { path: source });
  restitch("convert", source, result, "--dtype", dtype, "--no-sync", "--allow", "overflow");
  const none = { bfloat16: [], float16: [], float32: [], float64: [], int64: [] };
  expect(await casts.call("mistakes", { source, result, dtype })).toEqual(none);
});
