// On a network file system each call is a round trip, so their number must follow files and bytes, not chunks.
import fs from "node:fs";
import path from "node:path";
import { afterEach, describe, expect, test, vi } from "vitest";
import { convert, open, verify } from "../../src/index.ts";
import { callsAreSlow, timed } from "../../src/storage/file-calls.ts";
import { along, counting, refusal, saveDcp, saveTorch } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

afterEach(() => void vi.restoreAllMocks());

/** Makes every call seem to take `milliseconds`. */
function pace(milliseconds) {
  let now = 0;
  vi.spyOn(process, "uptime").mockImplementation(() => {
    now += milliseconds / 1000;
    return now;
  });
  for (let call = 0; call < 12; call++) timed(() => {});
}

/** Counts the calls on files whose names match, and the most that were open, and reading, at once. */
function watch(pattern, onRead = () => {}) {
  const seen = { opens: 0, reads: 0, mostOpen: 0, mostReading: 0, open: new Set() };
  const real = { ...fs };
  let reading = 0;
  const opened = (file, descriptor) => {
    if (!pattern.test(file)) return descriptor;
    seen.opens++;
    seen.mostOpen = Math.max(seen.mostOpen, seen.open.add(descriptor).size);
    return descriptor;
  };
  const read = (descriptor) => seen.open.has(descriptor) && onRead(seen.reads++);
  const replacements = {
    openSync: (file, ...rest) => opened(file, real.openSync(file, rest[0])),
    open: (file, flags, done) => real.open(file, flags, (error, descriptor) => done(error, opened(file, descriptor))),
    readSync(descriptor, ...rest) {
      read(descriptor);
      return Reflect.apply(real.readSync, fs, [descriptor, ...rest]);
    },
    read(descriptor, into, at, length, position, done) {
      read(descriptor);
      seen.mostReading = Math.max(seen.mostReading, ++reading);
      real.read(descriptor, into, at, length, position, (error, count) => {
        reading--;
        done(error, count);
      });
    },
    closeSync: (descriptor) => [seen.open.delete(descriptor), real.closeSync(descriptor)],
    close: (descriptor, done) => [seen.open.delete(descriptor), real.close(descriptor, done)],
  };
  for (const [name, replacement] of Object.entries(replacements)) {
    vi.spyOn(fs, name as "open").mockImplementation(replacement as never);
  }
  return seen;
}

const layers = (count, shape) =>
  Object.fromEntries(Array.from({ length: count }, (_, index) => [`w${index}`, counting(shape, index)]));

const FILES = 8;
const dcp = (objects = {}) => saveDcp(scratch(), { ...layers(30, [FILES, 64]), ...objects }, along(0, FILES));

test("a file of many small items is written with one call", async () => {
  const source = await dcp();
  const output = path.join(scratch(), "out");
  const writes = vi.spyOn(fs, "writeSync");
  await convert(source, output, { to: "dcp", ranks: 2, sync: false });
  // Two data files, the index, and what staging notes.
  expect(writes.mock.calls.length).toBeLessThan(12);
  expect(await verify(output)).toMatchObject({ ok: true, checksummedBytes: 30 * FILES * 64 * 4 });
});

describe.each([
  ["quick", 0],
  ["slow", 1],
])("where calls are %s", (_, milliseconds) => {
  test("a DCP's file is opened and read once each for its objects, its headers and its data", async () => {
    const source = await dcp(Object.fromEntries(Array.from({ length: 40 }, (_, index) => [`step${index}`, index])));
    const output = path.join(scratch(), "out.safetensors");
    pace(milliseconds);
    const seen = watch(/\.distcp$/);
    await convert(source, output, { sync: false, weightsOnly: true });
    expect([seen.opens, seen.reads, seen.open.size]).toEqual([2 * FILES + 1, 2 * FILES + 40, 0]);
    expect(seen.mostReading >= FILES / 2).toBe(milliseconds > 0);
    expect(callsAreSlow()).toBe(milliseconds > 0);
    const { data } = await (await open(output)).tensor("w29").read();
    expect([...data]).toEqual(Array.from({ length: FILES * 64 }, (_, index) => 29 + index));
  });

  test("so it is for verify", async () => {
    const source = await dcp();
    pace(milliseconds);
    const seen = watch(/\.distcp$/);
    expect(await verify(source)).toMatchObject({ ok: true, checksummedBytes: 30 * FILES * 64 * 4 });
    expect([seen.opens, seen.reads]).toEqual([2 * FILES, 2 * FILES]);
  });

  test("a torch file of many tensors is listed in a few reads", async () => {
    const source = await saveTorch(path.join(scratch(), "many.pt"), layers(200, [64]));
    pace(milliseconds);
    const seen = watch(/\.pt$/);
    await open(source);
    expect(seen.opens).toBeLessThanOrEqual(2);
    expect(seen.reads).toBeLessThanOrEqual(10);
  });

  test("each file of a Universal Checkpoint takes one read to list", async () => {
    pace(milliseconds);
    const seen = watch(/exp_avg\.pt$/);
    await open("test/fixtures/deepspeed/universal_from_zero2/checkpoint");
    expect(seen.opens).toBeGreaterThan(0);
    expect(seen.reads).toBeLessThanOrEqual(2 * seen.opens);
  });

  test.each([
    ["headers", 0],
    ["data", FILES],
  ])("a file that changes while its %s are read is noticed", async (_, turn) => {
    const source = await dcp();
    const touch = () => fs.readdirSync(source).map((name) => fs.utimesSync(path.join(source, name), 1e9, 1e9));
    pace(milliseconds);
    const seen = watch(/\.distcp$/, (reads) => reads === turn && touch());
    const { reason } = await refusal(convert(source, path.join(scratch(), "out.pt"), { sync: false }));
    expect([reason, seen.open.size]).toEqual(["the file changed after it was opened", 0]);
  });
});
