import { createHash } from "node:crypto";
import fs from "node:fs";
import { afterAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { TABLE } from "../../src/models/transformers/table.generated.ts";
import { scratch } from "../support/scratch.ts";
import { distance } from "./support/logits.ts";
import { pythonModule, runPython } from "./support/python.ts";

const SCRIPTS = "scripts/transformers";
const OFFLINE = { env: { HF_HUB_OFFLINE: "1", PYTHONDONTWRITEBYTECODE: "1" } };
const SAMPLE = ["deepseek_v3", "gemma3", "gpt_neox", "mixtral", "nemotron_h", "qwen2_vl"];
const read = (file) => fs.readFileSync(file, "utf8");

const filled = pythonModule("filled.py", OFFLINE);
afterAll(filled.close);

test("the table is that of today's generator and transformers: if not, run `npm run update:table`", async () => {
  const sources = ["configs", "constructors", "conversions", "generate", "modules"].map((it) =>
    read(`${SCRIPTS}/${it}.py`),
  );
  const [, version] = /^transformers==(\S+)/m.exec(read("test/interop/environments/torch/pip.txt"));
  const hash = createHash("sha256").update([...sources, version, TABLE].join(""));
  expect(read("src/models/transformers/table.generated.ts").split("\n")[1]).toContain(hash.digest("hex"));

  const sample = JSON.parse(await runPython([`${SCRIPTS}/generate.py`, ...SAMPLE], OFFLINE));
  const table = JSON.parse(TABLE);
  expect(Object.keys(sample.types)).toEqual(SAMPLE);
  for (const part of Object.keys(table))
    for (const [key, value] of Object.entries(sample[part])) expect(table[part][key], key).toEqual(value);
});

test("export, release and copy agree with save_pretrained and dcp.load", async () => {
  expect(await runPython([`${SCRIPTS}/sweep.py`, ...SAMPLE], OFFLINE)).toMatch(/\n6 right$/);
});

test("a filled multimodal mixture of experts has the trained model's logits", async () => {
  const folder = scratch();
  const { before, after } = await filled.call("train", { folder });
  expect(distance(before, after)).toBeGreaterThan(0.01);
  for (const source of ["whole", "apart"]) {
    const output = scratch();
    await convert(`${folder}/${source}`, output, { to: "hf", fillFrom: `${folder}/base` });
    expect(distance(await filled.call("logits", { folder: output }), after)).toBeLessThan(1e-5);
  }
});
