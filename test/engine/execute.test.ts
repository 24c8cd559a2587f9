// The planner and the executor, against copies made an element at a time.
import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { setImmediate } from "node:timers/promises";
import { crc32 } from "node:zlib";
import { beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { execute } from "../../src/engine/execute.ts";
import { fingerprint } from "../../src/engine/fingerprint.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { readBuffer } from "../../src/engine/read.ts";
import { Thread } from "../../src/engine/threads.ts";
import { RestitchError } from "../../src/errors.ts";
import { memoryBytes, readAll } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import { Place } from "../../src/storage/place.ts";
import { rowMajorStrides, volume } from "../../src/tensor/box.ts";
import { narrow, split } from "../../src/tensor/compose.ts";
import { itemSize } from "../../src/tensor/dtype.ts";
import { permute } from "../../src/tensor/primitives.ts";
import { cast, Tensor, tensorOver } from "../../src/tensor/tensor.ts";
import { bytesOf, counting, refusal } from "../support/checkpoints.ts";
import { memoryStorage } from "../support/memory-storage.ts";
import { dot, forSeeds, indexesOf, seeded } from "../support/random.ts";
import { scratch } from "../support/scratch.ts";

const KINDS = ["file", "private", "shared", "store"];
const nothing = async () => {};

/** Sources and sinks of every kind. The store answers after a varying number of turns, so out of order. */
function places(random, folder, fault = nothing) {
  const before = async (operation) => {
    for (let turns = random.int(0, 2); turns > 0; turns--) await setImmediate();
    await fault(operation);
  };
  const partSize = random.pick([1, 100, 5000]);
  const roots = { file: new Place(localStorage, folder), store: new Place(memoryStorage({ before, partSize }), "s") };
  const allocate = (kind, length) => new Uint8Array(new (kind === "shared" ? SharedArrayBuffer : ArrayBuffer)(length));
  const written = new Map();
  let sources = 0;
  return {
    async source(kind, bytes) {
      const place = roots[kind]?.child(`source${sources++}`);
      await place?.write(bytes, { sync: false });
      if (place) return place.open();
      const copy = allocate(kind, bytes.length + 3).subarray(3);
      copy.set(bytes);
      return memoryBytes(copy);
    },
    sinks:
      (kind) =>
      async ({ name, size }) => {
        const place = roots[kind]?.child(name);
        if (!place) {
          const memory = allocate(kind, size + 1).subarray(1);
          written.set(name, async () => Buffer.from(memory));
          return { address: { buffer: memory.buffer, byteOffset: 1 }, finish: nothing, abort: nothing };
        }
        written.set(name, async () => readAll(await place.open()));
        const sink = await place.storage.create(place.path, size, { sync: false });
        if (!("partSize" in sink)) return sink;
        const lengths = [];
        return {
          ...sink,
          write(index, bytes) {
            lengths[index] = bytes.length;
            return sink.write(index, bytes);
          },
          finish() {
            assert([...lengths].slice(0, -1).every((length) => length >= partSize));
            return sink.finish();
          },
        };
      },
    output: (name) => written.get(name)(),
  };
}

/** Small whole numbers are exact in every floating dtype, so a cast has one right answer. */
function encode(values, dtype) {
  if (dtype !== "bfloat16") return bytesOf((dtype === "float32" ? Float32Array : Float64Array).from(values));
  return bytesOf(Uint16Array.from(new Uint32Array(Float32Array.from(values).buffer), (bits) => bits >>> 16));
}

/** A tensor in random pieces with random strides, and the bytes that it stands for. */
async function randomTensor(random, makeSource) {
  const FLOATS = ["bfloat16", "float32", "float64"];
  const isCast = random.chance(0.4);
  const dtype = random.pick(isCast ? FLOATS : ["uint8", "int16", "float32", "int64", "complex128"]);
  const casts = isCast ? Array.from({ length: random.int(1, 2) }, () => random.pick(FLOATS)) : [];
  const shape = random.pick([random.shape(4, 6), random.shape(2, 40), random.shape(1, 900)]);
  const [width, strides] = [itemSize(casts.at(-1) ?? dtype), rowMajorStrides(shape)];
  const expected = Buffer.alloc(volume(shape) * width);
  const pieces = [];
  for (const box of random.tiling(shape, random.int(0, 3))) {
    const layout = random.layout(box.size);
    const [start, position] = [random.int(0, 2), random.int(0, 7)];
    const values = random.bytes((start + layout.span) * (isCast ? 1 : width));
    const [stored, wanted] = [dtype, casts.at(-1)].map((each) => (isCast ? encode(values, each) : values));
    for (const index of indexesOf(box.size)) {
      const from = (start + dot(index, layout.strides)) * width;
      expected.set(wanted.subarray(from, from + width), (dot(box.offset, strides) + dot(index, strides)) * width);
    }
    const bytes = await makeSource(Buffer.concat([random.bytes(position), stored]));
    const source = { kind: "stored", dtype, bytes, position, length: stored.length, crc: crc32(stored) };
    pieces.push({ ...box, source, start, strides: layout.strides });
  }
  if (random.chance(0.2)) pieces.push(random.pick(pieces));
  return { tensor: casts.reduce((all, each) => cast(all, each), new Tensor(dtype, shape, pieces)), expected };
}

/** A file of headers, tensors, a checksum after each, and perhaps all the checksums first. */
async function randomFile(random, name, makeSource) {
  const crcs = new Map();
  const parts = [];
  const late = (needs, slots) => {
    const render = (crcOf) => bytesOf(Uint32Array.from(slots, crcOf));
    return [{ length: 4 * slots.length, needs, render }, render((slot) => crcs.get(slot))];
  };
  for (let count = random.int(0, 3); count > 0; count--) {
    const { tensor, expected } = await randomTensor(random, makeSource);
    const [header, slot] = [random.bytes(random.int(0, 300)), { name: `${name}.${count}`, tensor, checksum: true }];
    crcs.set(slot, crc32(expected));
    parts.push([header, header], [slot, expected]);
    if (random.chance(0.5)) parts.push(late("earlier", [...crcs.keys()]));
  }
  if (random.chance(0.5)) parts.unshift(late("all", [...crcs.keys()]));
  return {
    name,
    segments: parts.map(([part]) => part),
    expected: Buffer.concat(parts.map(([, bytes]) => bytes)),
    crcs,
  };
}

const randomResources = (random) => ({
  memory: random.pick([1024, 3000, 4096, 20_000, 2 ** 18]),
  threads: random.int(1, 3),
  maxGap: random.pick([0, 16, undefined]),
  background: random.chance(0.3),
});

// A small job would end before a new worker had started.
beforeAll(async () => {
  const threads = Thread.borrow(3);
  expect(await Promise.all(threads.map(({ ready }) => ready))).toEqual([true, true, true]);
  await Promise.all(threads.map((thread) => thread.giveBack()));
});

describe.each(KINDS)("to a %s sink", (sinkKind) => {
  test("random plans give the right bytes and checksums", async () => {
    const folder = scratch();
    const run = vi.spyOn(Thread.prototype, "run");
    onTestFinished(() => run.mockRestore());
    await forSeeds(40, async (_, seed) => {
      const random = seeded(seed * KINDS.length + KINDS.indexOf(sinkKind));
      const { source, sinks, output } = places(random, folder);
      const kinds = random.shuffled(KINDS).slice(0, random.int(1, 2));
      const files = [];
      for (let count = random.int(1, 3); count > 0; count--)
        files.push(await randomFile(random, `file${count}`, (bytes) => source(random.pick(kinds), bytes)));

      const reports = [];
      const options = { ...randomResources(random), onProgress: (report) => reports.push(report) };
      const crcs = new Map();
      await execute(planFiles(files), sinks(sinkKind), { ...options, onChecksum: (slot, crc) => crcs.set(slot, crc) });
      for (const file of files) {
        assert(file.expected.equals(await output(file.name)), `${file.name} differs`);
        for (const [slot, crc] of file.crcs) assert.equal(crcs.get(slot), crc);
      }
      const total = files.reduce((sum, { expected }) => sum + expected.length, 0);
      if (total > 0) assert.deepEqual(reports.at(-1), { bytesDone: total, bytesTotal: total });
    });
    if (sinkKind === "file" || sinkKind === "shared") expect(run).toHaveBeenCalled();
  });

  const manyFiles = (tensor) =>
    planFiles(
      split(tensor, 0, new Array(20).fill(4)).map((part, n) => ({
        name: `${n}`,
        segments: [{ name: "w", tensor: part }],
      })),
    );

  test("whatever fails, the job ends with that error, and each sink is ended once", async () => {
    const folder = scratch();
    await forSeeds(24, async (random, seed) => {
      const failing = ["create", "read", "finish", "progress", "abort", sinkKind === "store" ? "write" : "read"][
        seed % 6
      ];
      const [failure, controller] = [new RestitchError("io", "broken"), new AbortController()];
      let countdown = Number.POSITIVE_INFINITY;
      const step = (operation) => {
        if (operation === "progress" && failing === "abort" && --countdown === 0) controller.abort(failure);
        if (operation === failing && --countdown === 0) throw failure;
      };
      const { source, sinks } = places(random, folder, (operation) => /read|write/.test(operation) && step(operation));
      const bytes = await source(failing === "read" ? "store" : random.pick(KINDS), random.bytes(32_000));
      const plan = manyFiles(
        tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: 32_000 }, [80, 400]),
      );
      const endings = [];
      const createSink = async (file) => {
        step("create");
        const [sink, index] = [await sinks(sinkKind)(file), endings.push(0) - 1];
        const end = async (how) => {
          endings[index]++;
          step(how);
        };
        return { ...sink, finish: () => end("finish"), abort: () => end("cancel") };
      };
      countdown = random.int(1, 15);
      const options = { ...randomResources(random), signal: controller.signal, onProgress: () => step("progress") };
      assert.equal((await refusal(execute(plan, createSink, options))).reason, "broken");
      assert.deepEqual(
        endings.filter((count) => count !== 1),
        [],
      );
    });
  });
});

describe("serial sources", () => {
  const [SOURCES, SIZE] = [24, 5 * 2 ** 18];
  const content = seeded(0).bytes(SIZE + SOURCES);

  /** Each file has the second half of one source and the first half of the next, so that files wait for each other. */
  function job(step = () => {}, signal = undefined) {
    const seen = { running: 0, most: 0, endings: [] };
    const halves = Array.from({ length: SOURCES }, (_, index) => {
      let next = 0;
      const read = async (into, position) => {
        assert.equal(position, next);
        seen.most = Math.max(seen.most, ++seen.running);
        for (let turns = index % 5; turns >= 0; turns--) await setImmediate();
        seen.running--;
        step();
        into.set(content.subarray(index + position, index + position + into.length));
        next += into.length;
      };
      const bytes = { name: `${index}`, size: SIZE, serial: true, read };
      const tensor = tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: SIZE }, [SIZE]);
      return split(tensor, 0, [SIZE / 2, SIZE / 2]).map((half) => ({ name: "w", tensor: half, checksum: true }));
    }).flat();
    const files = Array.from({ length: SOURCES + 1 }, (_, index) => ({
      name: `${index}`,
      segments: halves.slice(Math.max(0, 2 * index - 1), 2 * index + 1),
    }));
    const createSink = async ({ size }) => {
      const index = seen.endings.push(0) - 1;
      const end = async () => void seen.endings[index]++;
      return { address: { buffer: new ArrayBuffer(size), byteOffset: 0 }, finish: end, abort: end };
    };
    const crcs = new Map();
    const options = { threads: 3, signal, onChecksum: (slot, crc) => crcs.set(slot, crc) };
    return { seen, halves, crcs, done: execute(planFiles(files), createSink, options) };
  }

  test("are read side by side, and each in order", async () => {
    const { seen, halves, crcs, done } = job();
    await done;
    const startOf = (index) => (index >> 1) + (index % 2) * (SIZE / 2);
    expect(halves.map((slot) => crcs.get(slot))).toEqual(
      halves.map((_, index) => crc32(content.subarray(startOf(index), startOf(index) + SIZE / 2))),
    );
    expect(seen.most).toBeGreaterThan(1);
  });

  test.each([1, 2, 7, 30])("end the job, and each sink once, on a failure or a cancellation at read %i", async (at) => {
    for (const cancels of [false, true]) {
      const [failure, controller] = [new RestitchError("io", "broken"), new AbortController()];
      let reads = 0;
      const { seen, done } = job(() => {
        if (++reads !== at) return;
        if (!cancels) throw failure;
        controller.abort(failure);
      }, controller.signal);
      expect((await refusal(done)).reason).toBe("broken");
      expect([seen.running, new Set(seen.endings)]).toEqual([0, new Set([1])]);
    }
  });
});

test("a flipped bit anywhere in a stored item is caught, however the item is read", async () => {
  const folder = scratch();
  await forSeeds(150, async (random, seed) => {
    const { source, sinks } = places(random, folder);
    const shape = [random.int(2, 12), random.int(2, 12), random.int(2, 12)];
    const stored = random.bytes(4 * volume(shape));
    const crc = crc32(stored);
    const damaged = seed % 5 > 0;
    if (damaged) stored[random.pick([0, stored.length - 1, random.int(0, stored.length - 1)])] ^= 1 << random.int(0, 7);
    const bytes = await source(random.pick(KINDS), stored);
    let tensor = tensorOver(
      { kind: "stored", dtype: "float32", bytes, position: 0, length: stored.length, crc },
      shape,
    );
    if (random.chance(0.5)) tensor = permute(tensor, random.shuffled([0, 1, 2]));
    if (random.chance(0.3)) tensor = cast(tensor, "bfloat16");
    const axis = random.int(0, 2);
    const first = random.int(1, tensor.shape[axis] - 1);
    const halves = split(tensor, axis, [first, tensor.shape[axis] - first]);
    const most = narrow(tensor, axis, 1, tensor.shape[axis] - 1);
    const parts = random.pick([[tensor], [tensor, tensor], halves, halves.toReversed(), [most]]);
    const plan = planFiles(parts.map((part, n) => ({ name: `${n}`, segments: [{ name: "w", tensor: part }] })));

    const job = execute(plan, sinks(random.pick(KINDS)), { ...randomResources(random), checkShare: 0.5 });
    if (damaged) assert.match((await refusal(job)).message, /"w": bytes .* fail their checksum/);
    else await job;
  });
});

test("a plan is the same each time, changes with its source, and runs a file at a time", async () => {
  const make = async (seed) => {
    const random = seeded(seed);
    const { source, sinks, output } = places(random, "");
    const files = [];
    for (const name of "abcd") files.push(await randomFile(random, name, (bytes) => source("store", bytes)));
    return { files, plan: planFiles(files), sinks, output };
  };
  const { files, plan, sinks, output } = await make(1);
  expect(fingerprint((await make(1)).plan)).toBe(fingerprint(plan));
  expect(fingerprint((await make(2)).plan)).not.toBe(fingerprint(plan));
  for (const file of plan.toReversed()) await execute([file], sinks("private"));
  for (const { name, expected } of files) expect(expected.equals(await output(name))).toBe(true);
});

test("no request to a store is larger than the memory budget", async () => {
  const sizes = [];
  const place = new Place(memoryStorage({ before: (_, __, bytes) => void sizes.push(bytes), partSize: 1 }), "in");
  await place.write(new Uint8Array(2 ** 20), { sync: false });
  const source = { kind: "stored", dtype: "float32", bytes: await place.open(), position: 0, length: 2 ** 20 };
  const plan = planFiles([{ name: "out", segments: [{ name: "w", tensor: tensorOver(source, [2 ** 18]) }] }]);
  sizes.length = 0;
  await execute(plan, ({ name, size }) => place.storage.create(name, size, { sync: false }), { memory: 2 ** 16 });
  expect(sizes.reduce((sum, size) => sum + size)).toBe(2 ** 21);
  expect(Math.max(...sizes)).toBeLessThanOrEqual(2 ** 16);
});

test("a source that stages its bytes in a file is read there, ranges that lie apart included", async () => {
  const whole = Buffer.from(Uint32Array.from({ length: 2 ** 15 }, (_, at) => at).buffer);
  const address = { path: path.join(scratch(), "window") };
  const stage = vi.fn(async (ranges, use) => {
    const parts = ranges.map(({ position, length }) => whole.subarray(position, position + length));
    fs.writeFileSync(address.path, Buffer.concat(parts));
    return use(address);
  });
  const bytes = { name: "staged", size: whole.length, serial: true, read: () => assert.fail("it was read"), stage };
  const tensor = tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: bytes.size }, [8, 2 ** 14]);
  const rows = Array.from({ length: 8 }, (_, row) => whole.subarray(row * 2 ** 14).subarray(5, 1005));
  assert.deepEqual(Buffer.from(await readBuffer("w", narrow(tensor, 1, 5, 1000))), Buffer.concat(rows));
  assert.deepEqual(Buffer.from(await readBuffer("w", tensor, { memory: 2 ** 16 })), whole);
  stage.mockRejectedValue(new RestitchError("io", "it has gone"));
  expect(await refusal(readBuffer("w", tensor))).toMatchObject({ code: "io", reason: "it has gone", tensor: "w" });
});

test("a file that changes after it was opened is not read", async () => {
  const file = path.join(scratch(), "data");
  fs.writeFileSync(file, "abcd");
  const bytes = await new Place(localStorage, file).open();
  fs.utimesSync(file, 1, 1);
  const tensor = tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: 4 }, [4]);
  expect(await refusal(readBuffer("w", tensor))).toMatchObject({ code: "damaged", file, tensor: "w" });
});

test.each([{ memory: 100 }, { memory: Number.NaN }, { threads: 0 }, { threads: 1.5 }])(
  "refuses %o",
  async (options) => {
    const plan = planFiles([{ name: "out", segments: [{ name: "w", tensor: counting([4]) }] }]);
    expect((await refusal(execute(plan, nothing, options))).code).toBe("invalid");
  },
);
