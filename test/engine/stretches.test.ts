// With little memory a stretch has few chunks, so small checkpoints take the path of those with millions.
import fs from "node:fs";
import path from "node:path";
import { crc32 } from "node:zlib";
import { afterEach, expect, test, vi } from "vitest";
import { timesBlockScales } from "../../src/engine/computed.ts";
import { execute } from "../../src/engine/execute.ts";
import { JobChecks } from "../../src/engine/job-checks.ts";
import { JobSources } from "../../src/engine/job-sources.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { average, convert, diff, open, verify } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { ChunksInFiles } from "../../src/tensor/chunks.ts";
import { selectionOf } from "../../src/tensor/deferred.ts";
import { identityOf, converted as swapped } from "../../src/tensor/source.ts";
import { Tensor } from "../../src/tensor/tensor.ts";
import { findElement, flipElement } from "../checks/support.ts";
import { along, contentOf, counting, saveDcp, saveSafetensors, saveTorch } from "../support/checkpoints.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const LITTLE = 2 ** 18;

afterEach(() => {
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
});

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

/** Runs a job, and gives the most pieces that it opened together. Its source has 96 chunks. */
async function watched(job) {
  const added = vi.spyOn(JobChecks.prototype, "add");
  const result = await job();
  const most = Math.max(...added.mock.results.map(({ value }) => value.length));
  added.mockRestore();
  return { result, most };
}

const RULES = [{ split: "w0", to: ["q", "k", "v"] }, { concat: ["w1", "w2"], to: "joined" }, { transpose: "w3" }];

test.each([
  [0, { to: "safetensors" }],
  [1, { to: "safetensors", dtype: "bfloat16" }],
  [1, { to: "torch" }],
  [0, { to: "dcp" }],
  [0, { to: "dcp", ranks: 4, dtype: "float16" }],
  [1, { to: "dcp", ranks: 1 }],
  [0, { to: "dcp", ranks: 15 }],
  [1, { to: "dcp", ranks: 3 }],
  [0, { to: "safetensors", rules: RULES }],
  [1, { to: "dcp", ranks: 5, rules: RULES }],
])("chunks cut on axis %d go to %j stretch by stretch, as they do at once", async (axis, options) => {
  const source = await saved(axis);
  const atOnce = await watched(() => converted(source, options));
  const inStretches = await watched(() => converted(source, { ...options, memory: LITTLE }));
  expect(filesIn(inStretches.result)).toEqual(filesIn(atOnce.result));
  expect(atOnce.most).toBeGreaterThan(96);
  expect(inStretches.most).toBeLessThan(20);
});

test("a file's tensors become many ranks' chunks stretch by stretch", async () => {
  const tensors = Object.fromEntries(Array.from({ length: 12 }, (_, at) => [`w${at}`, counting([15, 8], 1000 * at)]));
  const [source, options] = [await saveTorch(`${scratch()}/in.pt`, tensors), { to: "dcp", ranks: 8 }];
  const { result, most } = await watched(() => converted(source, { ...options, memory: LITTLE }));
  expect(filesIn(result)).toEqual(filesIn(await converted(source, options)));
  expect(most).toBeLessThan(20);
  await flipElement(source, "w11");
  await expect(converted(source, { ...options, memory: LITTLE })).rejects.toThrow(/w11.*fail their checksum/);
});

test("the inputs of an average are opened stretch by stretch, and checked", async () => {
  const sources = [await saved(0), await saved(1)];
  const averaged = async (options) => {
    const folder = scratch();
    await average(sources, `${folder}/out`, { to: "safetensors", sync: false, ...options });
    return contentOf(folder);
  };
  const { result, most } = await watched(() => averaged({ memory: LITTLE }));
  expect(result).toEqual(await averaged({}));
  expect(most).toBeLessThan(20);
  await flipElement(sources[1], "w11");
  await expect(averaged({ memory: LITTLE })).rejects.toThrow(/w11.*fail their checksum/);
});

test("a chunk that many files share is opened once", async () => {
  const source = await saved(1);
  const remembered = vi.spyOn(ChunksInFiles.prototype, "remember");
  await converted(source, { to: "dcp", ranks: 15, memory: LITTLE, threads: 1 });
  expect(remembered).toHaveBeenCalledTimes(96);
});

test.each([0, 1])("damage is found in a chunk of axis %d that no file holds whole", async (axis) => {
  const source = await saved(axis);
  await flipElement(source, "w11");
  await expect(converted(source, { to: "dcp", ranks: 15, memory: LITTLE })).rejects.toThrow(/w11.*fail their checksum/);
});

test("of ranks that each take little of a large chunk, one checks it", async () => {
  const source = await saveDcp(scratch(), { w: counting([40, 2 ** 15]) }, along(1, 2));
  await flipElement(source, "w");
  const destination = `${scratch()}/out`;
  const failures = [];
  for (let rank = 0; rank < 4; rank++) {
    const options = { to: "dcp", ranks: 40, memory: LITTLE, sync: false, distributed: true, worldSize: 4 } as const;
    vi.stubEnv("RANK", String(rank));
    await convert(source, destination, options).catch(({ message }) => failures.push(message));
  }
  expect(failures).toEqual([expect.stringMatching(/fail their checksum/)]);
  expect(fs.existsSync(destination)).toBe(false);
});

const DAMAGE = {
  none: async () => {},
  "a flipped bit": (source) => flipElement(source, "w11"),
  "a NaN": async (source) => {
    const { file, position } = await findElement(source, "w7");
    fs.writeFileSync(file, fs.readFileSync(file).fill(0xff, position, position + 4));
  },
  "a missing file": async (source) => fs.rmSync(`${source}/__3_0.distcp`),
  "a short file": async (source) => fs.truncateSync(`${source}/__3_0.distcp`, 4000),
  "a wiped item": async (source) => {
    const bytes = fs.readFileSync(`${source}/__7_0.distcp`);
    fs.writeFileSync(`${source}/__7_0.distcp`, bytes.fill(0, (bytes.length * 11) / 12));
  },
};

test.each(Object.keys(DAMAGE).flatMap((kind) => [true, false].map((values) => [kind, values] as const)))(
  "verify finds the same stretch by stretch as at once: %s, with values %s",
  async (kind, values) => {
    const source = await saved();
    await DAMAGE[kind](source);
    const steps = [];
    const onProgress = ({ bytesDone, bytesTotal }) => steps.push(bytesDone / bytesTotal);
    const { result, most } = await watched(() => verify(source, { values, memory: LITTLE, onProgress }));
    expect(result).toEqual(await verify(source, { values }));
    expect([result.ok, most < 20]).toEqual([kind === "none", true]);
    expect([steps, steps.at(-1)]).toEqual([steps.toSorted((a, b) => a - b), 1]);
  },
);

test("a big-endian chunk that two stretches open at once has one source, and so one check", () => {
  const bytes = memoryBytes(new Uint8Array(4));
  const chunkAt = () => ({ offset: [0], size: [1], place: { position: 0, length: 4 } });
  const chunks = new ChunksInFiles({ name: "w", dtype: "float32", shape: [1] }, [bytes], { chunkAt });
  const seen = [...chunks.pieces(), ...chunks.pieces()].map(({ source }) => {
    const stored = { kind: "stored", dtype: "float32", bytes, position: 0, length: 4, crc: 1 } as const;
    source.content = { source: swapped(stored, "swap-bytes"), start: 0, strides: [1] };
    return identityOf(source.content.source);
  });
  expect(seen[1]).toBe(seen[0]);
});

test("a job knows at its start of the compressed inputs of what it computes from deferred ones", async () => {
  const compressed = fixture("dcp/zstd").source;
  const plain = `${await converted(compressed, { to: "dcp", ranks: 8 })}/out`;
  const opened = vi.spyOn(JobSources.prototype, "open");
  const streamsKnown = async (memory) => {
    await average([compressed, plain], `${scratch()}/out`, {
      to: "safetensors",
      weightsOnly: true,
      sync: false,
      memory,
    });
    return (await opened.mock.results.at(-1).value).filter(({ serial }) => serial).length;
  };
  expect([await streamsKnown(undefined), await streamsKnown(LITTLE / 4)]).toEqual([6, 6]);
});

test("a lost chunk stops only the jobs that need it", async () => {
  const source = await saved();
  fs.rmSync(`${source}/__7_0.distcp`);
  const checkpoint = await open(source);
  const { data } = await checkpoint.tensor("w1").slice([0, 14]).read();
  expect([data.length, data.at(-1)]).toEqual([112, 1111]);
  await expect(checkpoint.tensor("w1").slice([13, 15]).read()).rejects.toThrow(/w1.*missing/);
  await expect(converted(source, { to: "dcp", ranks: 15, memory: LITTLE, check: false })).rejects.toThrow(
    /w0.*missing/,
  );
});

test("diff compares stretch by stretch", async () => {
  const source = await saved();
  const other = await saveSafetensors(`${scratch()}/other.safetensors`, { w11: counting([15, 8], 11001) });
  for (const second of [await saved(1), other]) {
    const { result, most } = await watched(() => diff(source, second, { memory: LITTLE }));
    expect(result).toEqual(await diff(source, second));
    expect(most).toBeLessThan(20);
  }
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

test.each([
  ["copied", (tensor) => tensor],
  ["computed", (tensor) => timesBlockScales("w", tensor, counting([1, 1], 2), [20, 3])],
])("a %s file is not reported done while the unread part of a source may still fail its check", async (_, use) => {
  const data = new Uint8Array(20 * 16);
  const [bytes, crc] = [memoryBytes(data), crc32(new Uint8Array(16))];
  const piece = (row) => {
    const source = { kind: "stored", dtype: "float32", bytes, position: 16 * row, length: 16, crc } as const;
    return { offset: [row, 0], size: [1, 3], source, start: 0, strides: [3, 1] };
  };
  const pieces = (numbers = [...Array(20).keys()]) => numbers.map(piece);
  const chunks = { dtype: "float32", shape: [20, 3], firstId: 0, pieces, files: Array(20).fill(bytes) };
  const plan = planFiles([
    { name: "out", segments: [{ name: "w", tensor: use(new Tensor("float32", [20, 3], [selectionOf(chunks)])) }] },
  ]);
  const sink = { partSize: 1, write: async () => {}, finish: async () => {}, abort: async () => {} };
  const onFileDone = vi.fn();
  const run = () => execute(plan, async () => sink, { memory: LITTLE / 4, checkShare: 0.5, onFileDone });
  await run();
  data[319] = 1;
  await expect(run()).rejects.toThrow(/bytes 304 to 320 fail their checksum/);
  expect(onFileDone).toHaveBeenCalledTimes(1);
});
