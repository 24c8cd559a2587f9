import fs from "node:fs";
import { crc32 } from "node:zlib";
import { expect, test } from "vitest";
import { convert, open, verify } from "../../src/index.ts";
import { counting, flipBit, parseSafetensors, refusal, saveSafetensors, zeros } from "../support/checkpoints.ts";
import { flipElement, inScratch, kindsFound } from "./support.ts";

const save = () =>
  saveSafetensors(inScratch("a.safetensors"), { 10: counting([2, 3]), none: zeros([0, 1]), 2: counting([4], 7) });

test("safetensors metadata holds zlib's CRC-32 of each tensor", async () => {
  const { metadata, tensors } = parseSafetensors(await save());
  const [version, , ...crcs] = metadata["restitch.crc32"].split(" ");
  expect([metadata.format, version]).toEqual(["pt", "v1"]);
  expect(crcs.map((word) => Number.parseInt(word, 16))).toEqual(
    [2, 10, "none"].map((name) => crc32(tensors[name].data)),
  );
});

test("metadata that another tool copied to changed tensors raises no alarm", async () => {
  const file = await save();
  await flipElement(file);
  expect(await kindsFound(file)).toEqual(["checksum"]);

  const bytes = fs.readFileSync(file);
  const length = bytes.readUInt32LE(0);
  bytes.write(JSON.stringify(JSON.parse(bytes.toString("utf8", 8, 8 + length))).padEnd(length), 8);
  fs.writeFileSync(file, bytes);
  expect(await verify(file)).toMatchObject({ findings: [], checksummedBytes: 0 });
});

test("reading a tensor checks it, unless told not to", async () => {
  const file = await save();
  const { tensor } = await flipElement(file);
  expect((await refusal((await open(file)).tensor(tensor).read())).message).toContain("checksum");
  await (await open(file, { check: false })).tensor(tensor).read();
});

test.each(["b.safetensors", "b.pdparams"])(
  "no flipped bit in %s changes what is read and goes unnoticed",
  async (name) => {
    const file = inScratch(name);
    await convert(await save(), file, { sync: false, allow: ["untransposed"] });
    const content = async () => (await open(file)).readAll();
    const [bytes, expected] = [fs.readFileSync(file), await content()];
    let noticed = 0;
    for (let at = 0; at < bytes.length; at++) {
      flipBit(file, at, at % 8);
      const found = await content().catch((error) => void expect(error.name).toBe("RestitchError"));
      if (found === undefined) noticed++;
      else expect(found).toEqual(expected);
      fs.writeFileSync(file, bytes);
    }
    expect(noticed).toBeGreaterThan(0.9 * bytes.length);
  },
);
