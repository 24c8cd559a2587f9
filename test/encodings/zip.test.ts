import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { crc32 } from "node:zlib";
import { expect, test } from "vitest";
import { locateEntry, readDirectory } from "../../src/encodings/zip/read.ts";
import { layOutZip } from "../../src/encodings/zip/write.ts";
import { memoryBytes, readRange, wholeRange } from "../../src/storage/bytes.ts";
import { locate } from "../../src/storage/locate.ts";
import { forSeeds } from "../support/random.ts";
import { scratch } from "../support/scratch.ts";
import { listZip, plainZip, unzip } from "../support/zip.ts";

const randomMembers = (random) =>
  new Map(
    Array.from({ length: random.int(1, 5) }, (_, index) => [
      `${random.pick(["a", "données/", "x".repeat(70)])}${index}`,
      Buffer.from(random.bytes(random.pick([0, 1, random.int(2, 3000)]))),
    ]),
  );

async function contentsOf(archive) {
  const found = new Map();
  for (const entry of await readDirectory(archive)) {
    const { bytes, position, length } = await locateEntry(archive, entry);
    found.set(entry.name, await readRange(bytes, position, length));
    assert.equal(entry.crc, crc32(found.get(entry.name)));
  }
  return found;
}

test("yauzl reads what we write, and every member is aligned", () =>
  forSeeds(40, async (random) => {
    const members = randomMembers(random);
    const contents = [...members.values()];
    const crcs = contents.map((content) => crc32(content));
    const zip = layOutZip(Array.from(members, ([name, { length }]) => ({ name, size: length })));
    const body = contents.flatMap((content, index) => [content, zip.after(index, (member) => crcs[member])]);
    const bytes = Buffer.concat([zip.firstHeader, ...body]);
    assert.deepEqual(await unzip(bytes), members);
    const archive = wholeRange(memoryBytes(bytes));
    assert.deepEqual(await contentsOf(archive), members);
    for (const entry of await readDirectory(archive))
      assert.equal((await locateEntry(archive, entry)).position % 64, 0);
  }));

test("we read other archivers' zips: deflated, with a comment, or inside a larger file", () =>
  forSeeds(40, async (random) => {
    const members = randomMembers(random);
    const comment = "c".repeat(random.pick([0, 990, 1010, 65_535]));
    const zip = plainZip(members, { deflate: random.chance(0.5), comment });
    assert.deepEqual(await unzip(zip), members);
    const bytes = memoryBytes(Buffer.concat([random.bytes(13), zip, zip]));
    assert.deepEqual(await contentsOf({ bytes, position: 13, length: zip.length }), members);
  }));

test.each([2 ** 32 - 200, 2 ** 32 - 1, 5 * 2 ** 30])("a member of %d bytes, and one after it", async (size) => {
  const [file, last] = [path.join(scratch(), "sparse.zip"), Buffer.from("the end")];
  const zip = layOutZip([
    { name: "big", size },
    { name: "last", size: last.length },
  ]);
  fs.writeFileSync(file, zip.firstHeader);
  fs.truncateSync(file, zip.firstHeader.length + size);
  const crcOf = (member) => [1, crc32(last)][member];
  fs.appendFileSync(file, Buffer.concat([zip.after(0, crcOf), last, zip.after(1, crcOf)]));

  const { entries, close } = await listZip(file);
  expect([entries[0].uncompressedSize, await entries[1].read()]).toEqual([size, last]);
  close();
  const archive = wholeRange(await (await locate(file)).open());
  const ours = await readDirectory(archive);
  expect(ours.map((it) => [it.size, it.headerAt])).toEqual(
    entries.map((it) => [it.uncompressedSize, it.relativeOffsetOfLocalHeader]),
  );
  expect(await readRange(archive.bytes, (await locateEntry(archive, ours[1])).position, last.length)).toEqual(last);
});
