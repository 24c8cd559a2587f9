import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { convert, open } from "../../src/index.ts";
import { toPlain } from "../../src/state/plain.ts";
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

test("a tracker that is ahead of the data points to the newest complete step", async () => {
  expect((await failure(path.dirname(fixture("run-dir/tracker-ahead").source))).hint).toContain("iteration: 4");
});
