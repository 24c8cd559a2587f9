// Each job runs in a heap that could not hold objects for all of the checkpoint's 102,400 chunks.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { contentOf, counting, parseSafetensors, saveSafetensors } from "../support/checkpoints.ts";
import { start } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";

const [TENSORS, RANKS] = [400, 256];
const SHAPE = [2 * RANKS, 4];
const SMALL_HEAP = { NODE_OPTIONS: "--max-old-space-size=56" };
const LIBRARY = new URL("../../dist/index.js", import.meta.url).href;

let [folder, plain, sharded] = ["", "", ""];

const run = (...args) => start(args, SMALL_HEAP).ended;

async function succeed(...args) {
  const { status, stderr } = await run(...args);
  expect(status, stderr).toBe(0);
}

beforeAll(async () => {
  folder = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-"));
  [plain, sharded] = [`${folder}/plain.safetensors`, `${folder}/sharded`];
  const tensors = Array.from({ length: TENSORS }, (_, at) => [`model.w${at}`, counting(SHAPE, 4096 * at)]);
  await saveSafetensors(plain, Object.fromEntries(tensors));
  await succeed("convert", plain, sharded, "--to", "dcp", "--ranks", RANKS, "--no-sync");
}, 120_000);

afterAll(() => fs.rmSync(folder, { recursive: true }));

test("chunks are cut for another number of ranks", async () => {
  const [found, expected] = [`${scratch()}/out`, `${scratch()}/out`];
  await succeed("convert", sharded, found, "--to", "dcp", "--ranks", 171, "--no-sync");
  await convert(plain, expected, { to: "dcp", ranks: 171, sync: false });
  expect(contentOf(found)).toEqual(contentOf(expected));
});

test("rules split and transpose every tensor", async () => {
  const out = scratch();
  const rules = [{ split: "model.w{n}", to: ["a{n}", "b{n}"], axis: 1 }, { transpose: "a{n}" }];
  fs.writeFileSync(`${out}/rules.json`, JSON.stringify(rules));
  await succeed("convert", sharded, `${out}/found.safetensors`, "--rules", `${out}/rules.json`, "--no-sync");
  await convert(plain, `${out}/expected.safetensors`, { rules, sync: false });
  const hashes = contentOf(out);
  expect(hashes["found.safetensors"]).toBe(hashes["expected.safetensors"]);
  expect(parseSafetensors(`${out}/found.safetensors`).tensors.a7.shape).toEqual([2, SHAPE[0]]);
});

test("an average of a checkpoint with itself is that checkpoint", async () => {
  const output = `${scratch()}/out.safetensors`;
  await succeed("average", sharded, sharded, output, "--no-sync");
  await succeed("diff", sharded, output);
});

test("verify passes it, and names the file that a copy lacks", async () => {
  await succeed("verify", sharded);
  const copy = `${scratch()}/copy`;
  fs.cpSync(sharded, copy, { recursive: true, filter: (name) => !name.endsWith("__77_0.distcp") });
  const { status, stdout } = await run("verify", copy);
  expect([status, stdout]).toEqual([1, expect.stringContaining("__77_0.distcp")]);
});

test.each(["all", "first"])("one rank loads all of it, with readers %s", (readers) => {
  const script = `
    import { Checkpointer, shard } from "${LIBRARY}";
    const arrays = Array.from({ length: ${TENSORS} }, () => new Float32Array(${SHAPE[0] * SHAPE[1]}));
    const model = Object.fromEntries(arrays.map((data, at) => ["w" + at, shard(data, { shape: [${SHAPE}] })]));
    await new Checkpointer(process.argv[1]).load({ model }, { readers: "${readers}" });
    console.log(arrays.every((data, at) => data.every((value, index) => value === 4096 * at + index)));`;
  const args = ["--input-type=module", "-e", script, sharded];
  const { stdout, stderr } = spawnSync(process.execPath, args, { env: SMALL_HEAP, encoding: "utf8" });
  expect(stdout, stderr).toBe("true\n");
});
