import fs from "node:fs";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { scratch } from "../support/scratch.ts";
import { distance } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const current = pythonModule("older_transformers.py");
const older = pythonModule("older_transformers.py", { overlay: "transformers4" });
afterAll(() => Promise.all([current.close(), older.close()]));

const TOLERANCE = 1e-5;
const tokens = [3, 1, 4, 1, 5, 9, 2, 6];
const config = {
  model_type: "llama",
  num_hidden_layers: 2,
  hidden_size: 32,
  num_attention_heads: 2,
  intermediate_size: 20,
  vocab_size: 23,
  initializer_range: 0.3,
  rope_parameters: { rope_type: "linear", factor: 2.5, rope_theta: 500000.5 },
};

test("transformers 4.57 and 5 give an export the trained model's logits", async () => {
  const [folder, output] = [scratch(), scratch()];
  const trained = await current.call("train", { folder, config, tokens });
  await convert(`${folder}/weights.pt`, output, { to: "hf", config: folder });
  const served = await Promise.all([older, current].map((it) => it.call("serve", { folder: output, tokens })));
  expect(served.map(({ version }) => version.split(".")[0])).toEqual(["4", "5"]);
  for (const { logits } of served) expect(distance(logits, trained.logits)).toBeLessThan(TOLERANCE);

  fs.copyFileSync(`${folder}/config.json`, `${output}/config.json`);
  const misread = await older.call("serve", { folder: output, tokens });
  expect(distance(misread.logits, trained.logits)).toBeGreaterThan(1000 * TOLERANCE);
});
