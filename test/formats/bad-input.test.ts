import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { convert, open, RestitchError } from "../../src/index.ts";
import { convertPlaces } from "../../src/operations/convert.ts";
import { toPlain } from "../../src/state/plain.ts";
import { readAll } from "../../src/storage/bytes.ts";
import { Place } from "../../src/storage/place.ts";
import {
  along,
  contentOf,
  counting,
  flipBit,
  python,
  refusal,
  saveDcp,
  saveTorch,
  writeFiles,
} from "../support/checkpoints.ts";
import { copyOfFixture, fixture } from "../support/fixtures.ts";
import { memoryStorage } from "../support/memory-storage.ts";
import { seeded } from "../support/random.ts";
import { scratch } from "../support/scratch.ts";
import { editTorchFile } from "../support/torch-files.ts";

/** The error of a conversion, which must leave nothing behind. */
async function failure(source, options = {}) {
  const folder = scratch();
  const error = await refusal(convert(source, path.join(folder, "out"), { to: "torch", sync: false, ...options }));
  expect(contentOf(folder)).toEqual({});
  return error;
}

const sharded = (cut = along(0, 2)) => saveDcp(scratch(), { w: counting([8, 4]), step: 1 }, cut);

test.each([
  ["empty", "", /the file is empty/],
  ["a web page", "<!doctype html>\n<title>404</title>", /no known checkpoint format.*doctype html/],
  ["the start of a zip", "PK\x03\x04", /truncated/],
  ["the start of safetensors", "\x40\0\0\0\0\0\0\0{", /truncated/],
])("a file that is %s", async (_, content, reason) => {
  const file = path.join(scratch(), "model.safetensors");
  fs.writeFileSync(file, content, "latin1");
  expect(await failure(file)).toMatchObject({ file, reason: expect.stringMatching(reason) });
});

test("a path with nothing there", async () => {
  const folder = scratch();
  expect(await failure(`${folder}/none`)).toMatchObject({ code: "not-found", file: `${folder}/none` });
  expect((await failure(folder)).reason).toBe("the folder is empty");
});

describe("a DCP folder", () => {
  test.each([
    ["no index", (folder) => fs.rmSync(`${folder}/.metadata`), /\.metadata is missing/],
    ["half an index", (folder) => fs.truncateSync(`${folder}/.metadata`, 100), /\.metadata: .*truncated/],
    ["a file missing", (folder) => fs.rmSync(`${folder}/__1_0.distcp`), /"w": .* is missing.*__1_0.distcp/],
    ["a file cut short", (folder) => fs.truncateSync(`${folder}/__1_0.distcp`, 99), /__1_0.distcp: "w": .*truncated/],
    [
      "a flipped bit",
      (folder) => {
        const file = `${folder}/__1_0.distcp`;
        flipBit(file, fs.readFileSync(file).indexOf(Buffer.from(Float32Array.of(20, 21).buffer)));
      },
      /__1_0.distcp: "w": .* fail their checksum/,
    ],
    [
      "a file from another save",
      async (folder) => fs.cpSync(`${await sharded(along(1, 2))}/__1_0.distcp`, `${folder}/__1_0.distcp`),
      /__1_0.distcp: "w": .*<float32 \[8, 2\]>, and the index says <float32 \[4, 4\]>/,
    ],
  ])("with %s", async (_, damage, message) => {
    const folder = await sharded();
    await damage(folder);
    expect((await failure(folder)).message).toMatch(message);
  });

  test.each(["safetensors", "torch", "dcp", "hf"])("whose chunks leave a gap, to %s", async (to) => {
    const folder = await sharded((tensor) => along(0, 4)(tensor).toSpliced(1, 1));
    expect(await failure(folder, { to })).toMatchObject({
      file: folder,
      tensor: "w",
      reason: "no stored piece covers [2:4, 0:4] of shape [8, 4]",
    });
  });

  test("gives what the damage spared", async () => {
    const folder = await sharded();
    fs.rmSync(`${folder}/__1_0.distcp`);
    const { data } = await (await open(folder)).tensor("w").slice(3).read();
    expect([...data]).toEqual([12, 13, 14, 15]);
  });
});

test("an index is not written with a chunk that does not fit its tensor", () => {
  const chunks = [{ offset: [1, 0], size: [2], place: { file: "__0_0.distcp", position: 0, length: 1 } }];
  expect(() => dcpIndexFile([[{ kind: "tensor", name: "w", dtype: "float32", shape: [2], chunks }]])).toThrow(
    /"w": its chunk .* does not fit its shape/,
  );
});

test.each(["../outside", "a/../../outside", "/outside", "..\\outside"])("an index that names %s", async (file) => {
  const place = { file, position: 0, length: 1 };
  const dcp = await writeFiles(scratch(), [dcpIndexFile([[{ kind: "object", name: "step", place }]])]);
  const hf = scratch();
  fs.writeFileSync(`${hf}/model.safetensors.index.json`, JSON.stringify({ weight_map: { w: file } }));
  for (const folder of [dcp, hf]) expect((await failure(folder)).reason).toContain("points outside the checkpoint");
});

test("keys called __proto__ and constructor are keys like any other", async () => {
  const text = '{"__proto__":{"changed":1},"constructor":{"prototype":{"changed":1}}}';
  const value = new Map(Object.entries(JSON.parse(text)).map(([key, inner]) => [key, python(inner)]));
  const file = await saveTorch(path.join(scratch(), "a.pt"), value);
  expect([...(await open(file)).objects.keys()]).toEqual(["__proto__.changed", "constructor.prototype.changed"]);
  expect(JSON.stringify(toPlain(value, String))).toBe(text);
  expect("changed" in {}).toBe(false);
});

test("a rank's optimizer state under a key that is no name", async () => {
  const folder = copyOfFixture("per-rank/fsdp2-tp-frozen");
  await editTorchFile(`${folder}/optim_world_size_4_rank_3.pt`, (saved) => {
    [...saved.get("state").values()][0].set(7, 1);
  });
  expect((await failure(folder)).reason).toContain("has the key 7, not a name");
});

test("a Hugging Face folder with a shard missing", async () => {
  const folder = copyOfFixture("hf/llama-sharded");
  const file = path.join(
    folder,
    fs.readdirSync(folder).find((name) => name.startsWith("model-00002")),
  );
  fs.rmSync(file);
  expect(await failure(folder)).toMatchObject({ code: "damaged", file });
});

test("a tracker that is ahead of the data points to the newest whole step", async () => {
  expect((await failure(path.dirname(fixture("run-dir/tracker-ahead").source))).hint).toContain("--iteration 4");
});

/** Converts a fixture, in memory, with one of its files changed in many ways. Each outcome is bytes or a refusal. */
async function outcomesOf(name, victim, options) {
  const { source } = fixture(name);
  const root = new Place(memoryStorage(), "root");
  const [input, output] = [root.child("in"), root.child("out")];
  for (const file of victim ? fs.readdirSync(source) : [])
    await input.child(file).write(fs.readFileSync(path.join(source, file)), { sync: false });
  const run = async (bytes) => {
    await (victim ? input.child(victim) : input).write(bytes, { sync: false });
    await convertPlaces(input, output, { to: "torch", overwrite: true, memory: 2 ** 16, ...options });
    return readAll(await output.open());
  };
  const original = fs.readFileSync(path.join(source, victim));
  const intact = await run(original);
  const random = seeded(original.length);
  const outcomes = { same: 0, different: 0, refused: 0 };
  for (let trial = 0; trial < TRIALS; trial++) {
    const [at, bytes] = [random.int(0, original.length - 1), Buffer.from(original)];
    bytes[at] ^= 1 << random.int(0, 7);
    try {
      outcomes[intact.equals(await run(trial % 10 === 0 ? original.subarray(0, at) : bytes)) ? "same" : "different"]++;
    } catch (error) {
      assert(error instanceof RestitchError && error.file, `byte ${at}: ${error.stack}`);
      outcomes.refused++;
    }
  }
  return outcomes;
}

const TRIALS = Number(process.env.RESTITCH_TRIALS ?? 60);

test.each([
  ["torch-save/tied-state-dict", ""],
  ["dcp/strided-items", "__0_0.distcp"],
  ["dcp/mesh-2d-tiles", "__3_0.distcp"],
  ["dcp/objects", "__0_0.distcp"],
  ["dcp/zstd", "__0_0.distcp"],
])("no flipped bit of %s %s changes the output unnoticed", async (name, victim) => {
  const { different, refused } = await outcomesOf(name, victim);
  expect([different, refused > 0]).toEqual([0, true]);
});

test.each([
  ["dcp/objects", ".metadata"],
  ["dcp/safetensors-items", "__0_0.distcp"],
  ["torch-save/legacy", ""],
  ["torch-save/python-objects", ""],
  ["torch-save/views", ""],
])("damage to %s %s that no checksum sees never crashes", async (name, victim) => {
  expect((await outcomesOf(name, victim, { check: false })).refused).toBeGreaterThan(0);
});
