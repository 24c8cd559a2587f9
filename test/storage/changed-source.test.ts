import fs from "node:fs";
import path from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { convert, diff } from "../../src/index.ts";
import { refusal, sparseSafetensors } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

/** Options that do `change` to the source once a job has begun to read it. */
async function setUp(change) {
  const source = sparseSafetensors(path.join(scratch(), "in.safetensors"), { w: 2 ** 15 });
  fs.utimesSync(source, 1e9, 1e9);
  // File times move in ticks of a few milliseconds.
  await setTimeout(15);
  let calls = 0;
  const onProgress = () => calls++ === 0 && change(source);
  return { source, output: `${source}.pt`, options: { memory: 8192, threads: 1, sync: false, onProgress } };
}

const rewrite = (file) => fs.writeFileSync(file, fs.readFileSync(file).fill(1, 4096));

test.each([
  ["rewritten", rewrite],
  ["cut short", (file) => fs.truncateSync(file, 4096)],
  ["rewritten with its time set back", (file) => [rewrite(file), fs.utimesSync(file, 1e9, 1e9)]],
])("a source that is %s under a read fails the job", async (_, change) => {
  const { source, output, options } = await setUp(change);
  expect((await refusal(convert(source, output, options))).reason).toMatch(/changed after it was opened/);
  expect(fs.existsSync(output)).toBe(false);
});

test("diff reports it too", async () => {
  const { source, options } = await setUp(rewrite);
  const other = sparseSafetensors(`${source}.other.safetensors`, { w: 2 ** 15 });
  expect(await diff(source, other, options).then(JSON.stringify, String)).toMatch(/changed after it was opened/);
});

test.each([
  ["chmod", (file) => fs.chmodSync(file, 0o400)],
  ["a hard link", (file) => fs.linkSync(file, `${file}.backup`)],
])("%s is no change", async (_, change) => {
  const { source, output, options } = await setUp(change);
  await convert(source, output, options);
  expect(fs.existsSync(output)).toBe(true);
});
