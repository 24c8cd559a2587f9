// Sizes at which something that works on small checkpoints stops working.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { crc32 } from "node:zlib";
import { expect, test } from "vitest";
import { open } from "../../src/index.ts";
import { along, counting, saveDcp, sparseSafetensors } from "../support/checkpoints.ts";
import { CLI, restitch } from "../support/cli.ts";
import { describeTensors } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { listZip } from "../support/zip.ts";

test("256 files become 256 others under ulimit -n 128", async () => {
  const source = await saveDcp(scratch(), { a: counting([256, 256]), b: counting([512, 256]) }, along(1, 256));
  const output = path.join(scratch(), "out");
  const command = [process.execPath, CLI, "convert", source, output, "--to=dcp", "--ranks=256", "--threads=4"];
  const result = spawnSync("sh", ["-c", 'ulimit -n 128 && exec "$@"', "sh", ...command], { encoding: "utf8" });
  expect(result.status, result.stderr).toBe(0);
  expect(fs.readdirSync(output)).toHaveLength(257);
  expect(await describeTensors(output)).toEqual(await describeTensors(source));
});

/** An index of `tensors` vectors in `chunks` chunks each, written directly: building it as values would take gigabytes. */
function writeIndex(file, tensors, chunks) {
  const int = (value) => `J${String.fromCharCode(value & 255, (value >> 8) & 255, (value >> 16) & 255, 0)}`;
  const text = (value) => `\x8c${String.fromCharCode(value.length)}${value}\x94`;
  const [METADATA, FILESYSTEM] = ["metadata", "filesystem"].map((name) => `torch.distributed.checkpoint.${name}`);
  const GLOBALS = [
    "torch\nSize",
    `${METADATA}\nChunkStorageMetadata`,
    `${METADATA}\nMetadataIndex`,
    `${FILESYSTEM}\n_StorageInfo`,
  ];
  const [SIZE, CHUNK, KEY, PLACE] = GLOBALS.map((_, slot) => `h${String.fromCharCode(slot)}`);
  const size = (length) => `${SIZE}${int(length)}\x85\x94\x85\x94R\x94`;
  const fields = (values) => Object.entries(values).map(([key, value]) => text(key) + value);
  const record = (type, values) => `${type})\x81\x94}\x94(${fields(values).join("")}ub`;
  const each = (make) => Array.from({ length: chunks }, (_, index) => make(index)).join("");
  const append = (part) => fs.appendFileSync(file, part, "latin1");

  append(`\x80\x04${GLOBALS.map((name) => `c${name}\n\x940`).join("")}c${METADATA}\nMetadata\n)\x81}(`);
  append(`${text("state_dict_metadata")}}(`);
  for (let number = 0; number < tensors; number++) {
    const entry = record(`c${METADATA}\nTensorStorageMetadata\n`, {
      properties: `c${METADATA}\nTensorProperties\nctorch\nfloat32\n\x85R`,
      size: size(chunks),
      chunks: `](${each((index) => record(CHUNK, { offsets: size(index), sizes: size(1) }))}e`,
    });
    append(text(`model.language_model.decoder.layers.${number}.self_attention.linear_qkv.weight`) + entry);
  }
  append(`u${text("storage_data")}}(`);
  for (let number = 0; number < tensors; number++) {
    const fqn = text(`model.language_model.decoder.layers.${number}.self_attention.linear_qkv.weight`);
    const key = (index) => record(KEY, { fqn, index: int(index), offset: size(index) });
    const place = (index) => ({
      relative_path: text(`__${index}_0.distcp`),
      offset: int(number * 1600),
      length: int(1600),
    });
    append(each((index) => key(index) + record(PLACE, place(index))));
  }
  append("uub.");
}

test("an index with a million entries opens", () => {
  const folder = scratch();
  writeIndex(`${folder}/.metadata`, 1000, 1000);
  expect(fs.statSync(`${folder}/.metadata`).size).toBeGreaterThan(230 * 2 ** 20);
  for (let rank = 0; rank < 1000; rank++) {
    fs.writeFileSync(`${folder}/__${rank}_0.distcp`, "");
    fs.truncateSync(`${folder}/__${rank}_0.distcp`, 1000 * 1600);
  }
  expect(JSON.parse(restitch("inspect", folder, "--json"))).toMatchObject({ ranks: 1000, parameters: 1_000_000 });
});

test("a tensor beyond 4 GiB, and one after it, go to torch and back", async () => {
  const [folder, length] = [scratch(), 2 ** 32 + 4096];
  const [source, torch, back] = ["in.safetensors", "out.pt", "back.safetensors"].map((name) => path.join(folder, name));
  sparseSafetensors(source, { large: length, last: 4 });
  // Marks on each side of the places where 32-bit arithmetic would wrap.
  const marks = [0, 2 ** 31 - 2, 2 ** 32 - 2, length - 4];
  const [descriptor, start] = [fs.openSync(source, "r+"), fs.statSync(source).size - length - 4];
  for (const [number, at] of [...marks, length].entries()) fs.writeSync(descriptor, `mar${number}`, start + at);
  let crc = 0;
  for (let at = 0, block = Buffer.alloc(2 ** 20); at < length; at += block.length) {
    const count = fs.readSync(descriptor, block, 0, Math.min(block.length, length - at), start + at);
    crc = crc32(block.subarray(0, count), crc);
  }
  fs.closeSync(descriptor);

  restitch("convert", source, torch, "--no-sync");
  const { entries, close } = await listZip(torch);
  const [large, last] = entries.filter(({ fileName }) => fileName.includes("/data/"));
  expect([large.uncompressedSize, large.crc32, String(await last.read())]).toEqual([length, crc, "mar4"]);
  close();

  restitch("convert", torch, back, "--no-sync");
  const checkpoint = await open(back);
  const parts = [...marks.map((at) => checkpoint.tensor("large").slice([at, at + 4])), checkpoint.tensor("last")];
  for (const [number, part] of parts.entries())
    expect(String(Buffer.from((await part.read()).data))).toBe(`mar${number}`);
});
