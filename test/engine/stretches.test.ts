// With little memory a stretch has few chunks, so small checkpoints take the path of those with millions.
import fs from "node:fs";
import path from "node:path";
import { crc32 } from "node:zlib";
import { afterEach, expect, test, vi } from "vitest";
import { execute } from "../../src/engine/execute.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { convert } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { DeferredPieces } from "../../src/tensor/deferred.ts";
import { Tensor } from "../../src/tensor/tensor.ts";
import { flipElement } from "../checks/support.ts";
import { along, contentOf, counting, saveDcp } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const LITTLE = 2 ** 18;

afterEach(() => vi.restoreAllMocks());

/** The last shard of each matrix is short, and the vector is in one chunk. */
function saved(axis = 0) {
  const matrices = Array.from({ length: 12 }, (_, at) => [`w${at}`, counting([15, 8], 1000 * at)]);
  return saveDcp(scratch(), { ...Object.fromEntries(matrices), bias: counting([1]), step: 3 }, along(axis, 8));
}

async function converted(source, options) {
  const folder = scratch();
  await convert(source, path.join(folder, "out"), { sync: false, ...options });
  return folder;
}

const filesIn = (folder) => (fs.statSync(`${folder}/out`).isFile() ? contentOf(folder) : contentOf(`${folder}/out`));

test.each([
  [0, { to: "safetensors" }],
  [1, { to: "safetensors", dtype: "bfloat16" }],
  [1, { to: "torch" }],
  [0, { to: "dcp" }],
  [0, { to: "dcp", ranks: 4, dtype: "float16" }],
  [1, { to: "dcp", ranks: 1 }],
])("chunks cut on axis %d go to %j stretch by stretch, as they do at once", async (axis, options) => {
  const source = await saved(axis);
  const atOnce = filesIn(await converted(source, options));
  const kept = vi.spyOn(DeferredPieces.prototype, "all");
  expect(filesIn(await converted(source, { ...options, memory: LITTLE }))).toEqual(atOnce);
  expect(kept).not.toHaveBeenCalled();
});

test.each([2, 3, 4, 16])("a DCP for %d ranks is the same, whatever its source's chunks", async (ranks) => {
  const options = { to: "dcp", ranks, memory: LITTLE };
  expect(filesIn(await converted(await saved(0), options))).toEqual(filesIn(await converted(await saved(1), options)));
});

test.each(["safetensors", "dcp"] as const)("damage in a late stretch leaves no %s", async (to) => {
  const [source, folder] = [await saved(), scratch()];
  await flipElement(source, "w11");
  await expect(convert(source, `${folder}/out`, { to, memory: LITTLE })).rejects.toThrow(/w11.*fail their checksum/);
  expect(fs.readdirSync(folder)).toEqual([]);
});

test.each(["safetensors", "dcp"] as const)("an item that does not open in a late stretch leaves no %s", async (to) => {
  const [source, folder] = [await saved(), scratch()];
  const file = path.join(source, "__7_0.distcp");
  const bytes = fs.readFileSync(file);
  fs.writeFileSync(file, bytes.fill(0, (bytes.length * 11) / 12));
  await expect(convert(source, `${folder}/out`, { to, memory: LITTLE })).rejects.toThrow(/w11.*no item begins/);
  expect(fs.readdirSync(folder)).toEqual([]);
});

test("a file is not reported done while the unread part of a source may still fail its check", async () => {
  const data = new Uint8Array(20 * 4);
  const [bytes, crc] = [memoryBytes(data), crc32(new Uint8Array(4))];
  const piece = (row) => {
    const source = { kind: "stored", dtype: "uint8", bytes, position: 4 * row, length: 4, crc } as const;
    return { offset: [row, 0], size: [1, 3], source, start: 0, strides: [3, 1] };
  };
  const pieces = (from, to) => Array.from({ length: to - from }, (_, at) => piece(from + at));
  const chunks = { first: piece(0), rowsEach: 1, pieces, files: Array(20).fill(bytes) };
  const plan = planFiles([
    { name: "out", segments: [{ name: "w", tensor: new Tensor("uint8", [20, 3], new DeferredPieces(chunks)) }] },
  ]);
  const sink = { partSize: 1, write: async () => {}, finish: async () => {}, abort: async () => {} };
  const onFileDone = vi.fn();
  const run = () => execute(plan, async () => sink, { memory: LITTLE / 4, checkShare: 0.5, onFileDone });
  await run();
  data[79] = 1;
  await expect(run()).rejects.toThrow(/bytes 76 to 80 fail their checksum/);
  expect(onFileDone).toHaveBeenCalledTimes(1);
});
