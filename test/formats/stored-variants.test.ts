// Ways of storing an item that the fixtures are too small, or from the wrong machine, to show.
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { unpickle } from "../../src/encodings/pickle/read.ts";
import { lookup } from "../../src/encodings/pickle/values.ts";
import { pickle } from "../../src/encodings/pickle/write.ts";
import { convert, open } from "../../src/index.ts";
import { memoryBytes, wholeRange } from "../../src/storage/bytes.ts";
import { decodedBytes } from "../../src/storage/decoded.ts";
import { along, counting, flipBit, refusal, saveDcp, saveTorch, tensorOf } from "../support/checkpoints.ts";
import { describeTensors } from "../support/fixtures.ts";
import { seeded } from "../support/random.ts";
import { scratch } from "../support/scratch.ts";
import { plainZip, unzip } from "../support/zip.ts";

/** A zstd frame of raw blocks, with no content size. */
function zstdFrame(bytes) {
  const blocks = [];
  for (let at = 0; at < bytes.length; at += 50_000) {
    const [block, header] = [bytes.subarray(at, at + 50_000), Buffer.alloc(3)];
    header.writeUIntLE((block.length << 3) | Number(at + block.length === bytes.length), 0, 3);
    blocks.push(header, block);
  }
  return Buffer.concat([Buffer.from("28b52ffd0038", "hex"), ...blocks]);
}

/** Passes every item of a DCP folder through `change`, each into a file of its own. */
async function rewriteItems(folder, change, transforms = null) {
  const index = unpickle(fs.readFileSync(`${folder}/.metadata`));
  for (const [number, { state }] of [...lookup(index, "storage_data").values()].entries()) {
    const [file, offset, length] = ["relative_path", "offset", "length"].map((field) => state.get(field));
    const item = await change(fs.readFileSync(`${folder}/${file}`).subarray(offset, offset + length));
    fs.writeFileSync(`${folder}/item${number}`, item);
    state.set("relative_path", `item${number}`).set("offset", 0).set("length", item.length);
    state.set("transform_descriptors", transforms);
  }
  fs.writeFileSync(`${folder}/.metadata`, pickle(index));
}

const deflated = async (zip) => plainZip(await unzip(zip), { deflate: true });

const STATE = {
  wide: tensorOf(seeded(1).bytes(4 * 300 * 600), [300, 600]),
  small: counting([4, 6]),
  other: counting([4, 6], 50),
  step: 3,
};

async function expectSameAfterConversion(source, expected) {
  expect(await describeTensors(source)).toEqual(expected);
  const output = path.join(scratch(), "out");
  await convert(source, output, { to: "dcp", ranks: 3, memory: 2 ** 18, sync: false });
  expect(await describeTensors(output)).toEqual(expected);
  expect((await open(output)).get("step")).toBe(3);
}

test.each([
  ["zstd", zstdFrame, ["stream.zstd/1"]],
  ["deflated", deflated, null],
])("%s DCP items that are larger than a decoder's chunk", async (_, change, transforms) => {
  const folder = await saveDcp(scratch(), STATE, along(1, 2));
  const expected = await describeTensors(folder);
  await rewriteItems(folder, change, transforms);
  await expectSameAfterConversion(folder, expected);
  flipBit(`${folder}/item0`, 200_000);
  expect(await refusal(describeTensors(folder))).toMatchObject({ code: "damaged", tensor: "wide" });
});

test("many compressed items that are read in turn are not decoded again and again", async () => {
  const plain = seeded(3).bytes(2 ** 20);
  const stored = memoryBytes(zstdFrame(plain));
  let fetched = 0;
  const read = (into, position) => {
    fetched += into.length;
    return stored.read(into, position);
  };
  const items = Array.from({ length: 24 }, () => decodedBytes(wholeRange({ ...stored, read }), "zstd", plain.length));
  const rows = Buffer.alloc(2 ** 13);
  for (let at = 0; at < plain.length; at += rows.length) {
    for (const item of items) {
      await item.read(rows, at);
      expect(rows.equals(plain.subarray(at, at + rows.length))).toBe(true);
    }
  }
  expect(fetched / (items.length * stored.size)).toBeLessThanOrEqual(2);
});

test.each([
  [50_000, /longer than 50000 bytes/],
  [100_001, /ends early/],
])("compressed data that should have %i bytes, and has not, is damaged", async (size, message) => {
  const item = decodedBytes(wholeRange(memoryBytes(zstdFrame(Buffer.alloc(100_000)))), "zstd", size);
  expect((await refusal(item.read(Buffer.alloc(size), 0))).message).toMatch(message);
});

test("an unknown transform is refused by name", async () => {
  const folder = await saveDcp(scratch(), { w: counting([2]) });
  await rewriteItems(folder, (item) => item, ["stream.rot13/1"]);
  expect((await refusal(open(folder))).message).toContain("stream.rot13/1");
});

test("a deflated torch file", async () => {
  const file = await saveTorch(path.join(scratch(), "in.pt"), STATE);
  const expected = await describeTensors(file);
  fs.writeFileSync(file, await deflated(fs.readFileSync(file)));
  await expectSameAfterConversion(file, expected);
});

test("a torch file from a big-endian machine", async () => {
  const widths = { uint8: 1, bfloat16: 2, float32: 4, int64: 8, complex64: 4, complex128: 8 };
  const random = seeded(2);
  const tensors = Object.entries(widths).map(([dtype, width]) => [
    dtype,
    tensorOf(random.bytes(15 * width * (dtype.startsWith("complex") ? 2 : 1)), [5, 3], dtype),
  ]);
  const file = await saveTorch(path.join(scratch(), "in.pt"), { ...Object.fromEntries(tensors), step: 3 });
  const expected = await describeTensors(file);
  const members = (await unzip(fs.readFileSync(file))).set("archive/byteorder", Buffer.from("big"));
  for (const [key, width] of Object.values(widths).entries()) {
    const bytes = members.get(`archive/data/${key}`);
    for (let at = 0; at < bytes.length; at += width) bytes.subarray(at, at + width).reverse();
  }
  fs.writeFileSync(file, plainZip(members));
  await expectSameAfterConversion(file, expected);
});
