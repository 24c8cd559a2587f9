import fs from "node:fs";
import { fileURLToPath } from "node:url";
import { expect, test, vi } from "vitest";
import { Op } from "../../src/encodings/pickle/opcodes.ts";
import { call, dict, instance, PyGlobal, tuple } from "../../src/encodings/pickle/values.ts";
import { tensorsOf } from "../../src/engine/plan.ts";
import { parseIndex, readIndex, streamIndex } from "../../src/formats/dcp/index-file.ts";
import { IndexScanner } from "../../src/formats/dcp/index-scanner.ts";
import { pickleIndex } from "../../src/formats/dcp/index-writer.ts";
import { convert, verify } from "../../src/index.ts";
import { planConversion } from "../../src/operations/convert.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { locate } from "../../src/storage/locate.ts";
import { ChunksInFiles } from "../../src/tensor/chunks.ts";
import { counting, saveSafetensors } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const plain = ({ entries, extras }) => ({
  extras,
  entries: entries.map((it) => ({ ...it, rows: 0, chunks: it.chunks?.slice() })),
});

function rowChunks(name: string, count: number, rest: number[]) {
  const chunks = Array.from({ length: count }, (_, row) => ({
    offset: [row, ...rest.map(() => 0)],
    size: [1, ...rest],
    place: { file: `__${row % 3}_0.distcp`, position: row * 2 ** 28, length: 300 * row },
  }));
  return { kind: "tensor", name, dtype: "float32", shape: [count, ...rest], chunks } as const;
}

const OBJECT = { kind: "object", name: "step", place: { file: "__0_0.distcp", position: 0, length: 9 } } as const;

test("an index is read back in small windows, and only its first records become objects", async () => {
  const entries = [rowChunks("a", 20_000, []), OBJECT, rowChunks("b", 50, [70_000, 2, 3]), rowChunks("é", 1, [5])];
  const bytes = pickleIndex(entries);
  const streamed = await streamIndex(memoryBytes(bytes), 3000);
  expect(plain(streamed).entries).toMatchObject(entries);
  const scanner = new IndexScanner();
  scanner.scan(bytes, true);
  expect([scanner.records.chunks.offset.length, scanner.records.items.name.length]).toEqual([20_050, 20_051]);
});

test("the indexes that frameworks wrote are the same streamed and parsed whole", async () => {
  const folder = fileURLToPath(new URL("../fixtures/", import.meta.url));
  const paths = fs.readdirSync(folder, { recursive: true, encoding: "utf8" }).filter((it) => it.endsWith("/.metadata"));
  expect(paths.length).toBeGreaterThan(3);
  for (const path of paths.filter((it) => !it.includes("bytecheckpoint"))) {
    const bytes = fs.readFileSync(folder + path);
    const [streamed, whole] = [await streamIndex(memoryBytes(bytes), 5000), parseIndex(bytes)];
    expect(JSON.stringify(plain(streamed).entries), path).toBe(JSON.stringify(plain(whole).entries));
  }
});

test("Megatron's save plans are passed over, but must be all there", async () => {
  const bytes = pickleIndex([rowChunks("a", 3, [])], dict({ all_local_plans: Array(2000).fill(1) }));
  expect((await streamIndex(memoryBytes(bytes), 3000)).extras).toEqual(dict({ all_local_plans: null }));
  await expect(readIndex(memoryBytes(bytes.subarray(0, -9)), 0)).rejects.toThrow(/truncated/);
});

test("verify finds damage in those plans, on which torch would fail", async () => {
  const step = scratch();
  const saved = new URL("../fixtures/megatron/dist-tp2-pp2-dp-reshardable/checkpoint/iter_0000002", import.meta.url);
  fs.cpSync(saved, step, { recursive: true });
  const bytes = fs.readFileSync(`${step}/.metadata`);
  const fetch = bytes.indexOf(Buffer.of(Op.BUILD, Op.LONG_BINGET), bytes.indexOf("all_local_plans")) + 1;
  fs.writeFileSync(`${step}/.metadata`, bytes.fill(0x27, fetch + 4, fetch + 5));
  expect((await verify(step)).findings).toMatchObject([{ reason: expect.stringMatching(/memo slot \d+ is empty/) }]);
});

test.each([1, 2])("one of %d tensors may have the name of those plans", async (count) => {
  const entries = [rowChunks("a", 3, []), rowChunks("all_local_plans", 3, [])].slice(-count);
  expect(plain(await readIndex(memoryBytes(pickleIndex(entries)), 0)).entries).toMatchObject(entries);
});

test("records that a framework keeps in a field of its own are read", async () => {
  const type = new PyGlobal("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata");
  const size = (length) => call(new PyGlobal("torch", "Size"), tuple(length));
  const bytes = pickleIndex(
    [rowChunks("a", 3, [])],
    dict({ plans: [instance(type, { offsets: size(4), sizes: size(5) })] }),
  );
  expect((await readIndex(memoryBytes(bytes), 0)).extras).toEqual(dict({ plans: [[[4], [5]]] }));
});

test("a changed byte gives the same index or error, streamed or not", async () => {
  const sound = pickleIndex([rowChunks("a", 3, [2]), OBJECT]);
  const outcome = async (read) => {
    try {
      return JSON.stringify(plain(await read()).entries);
    } catch (error) {
      return error.message;
    }
  };
  for (let at = 0; at < sound.length; at += 3) {
    const bytes = Buffer.from(sound);
    bytes[at] ^= 1 << (at % 8);
    expect(await outcome(() => readIndex(memoryBytes(bytes), 0)), `byte ${at}`).toBe(
      await outcome(() => parseIndex(bytes)),
    );
  }
});

test("planning a conversion makes no pieces of a sound DCP's tensors", async () => {
  const folder = scratch();
  const source = await saveSafetensors(`${folder}/source.safetensors`, { a: counting([8, 2]), b: counting([8, 2]) });
  await convert(source, `${folder}/dcp`, { to: "dcp", ranks: 4, sync: false });
  const made = vi.spyOn(ChunksInFiles.prototype, "pieces");
  const { plan } = await planConversion(await locate(`${folder}/dcp`), await locate(`${folder}/out.safetensors`), {
    dtype: "bfloat16",
  });
  expect(made).not.toHaveBeenCalled();
  expect(Array.from(tensorsOf(plan), ({ pieces }) => pieces.length)).toEqual([4, 4]);
  expect(made).toHaveBeenCalled();
});

test("tensors that are sharded alike share one list of boxes", () => {
  const { entries } = parseIndex(pickleIndex([rowChunks("a", 3, [2]), rowChunks("b", 3, [4]), rowChunks("c", 3, [2])]));
  const [a, b, c] = entries.map(({ chunks }) => chunks.sharding);
  expect(c).toBe(a);
  expect(b).not.toEqual(a);
});

test.each([
  ["a", [9, 2], /no stored piece covers \[8:9, 0:2\]/],
  ["b", [9, 2], /no stored piece covers \[8:9, 0:2\]/],
  ["b", [7, 2], /chunk \[6:8, 0:2\] lies outside its shape/],
])("chunks that tile another tensor are judged again where %s has the shape %j", async (name, shape, reason) => {
  const folder = scratch();
  const source = await saveSafetensors(`${folder}/source.safetensors`, {
    a: counting([8, 2]),
    b: counting([8, 2], 16),
  });
  await convert(source, `${folder}/dcp`, { to: "dcp", ranks: 4, sync: false });
  const { entries } = plain(parseIndex(fs.readFileSync(`${folder}/dcp/.metadata`)));
  fs.writeFileSync(
    `${folder}/dcp/.metadata`,
    pickleIndex(entries.map((it) => (it.name === name ? { ...it, shape } : it))),
  );
  await expect(convert(`${folder}/dcp`, `${folder}/out.safetensors`)).rejects.toMatchObject({
    tensor: name,
    message: expect.stringMatching(reason),
  });
});
