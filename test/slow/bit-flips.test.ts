import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { RestitchError } from "../../src/index.ts";
import { convertPlaces } from "../../src/operations/convert.ts";
import { readAll } from "../../src/storage/bytes.ts";
import { Place } from "../../src/storage/place.ts";
import { fixture } from "../support/fixtures.ts";
import { memoryStorage } from "../support/memory-storage.ts";
import { seeded } from "../support/random.ts";

/** Converts a fixture, in memory, with one of its files changed in many ways. Each outcome is bytes or a refusal. */
async function outcomesOf(name, victim, options) {
  const { source } = fixture(name);
  const root = new Place(memoryStorage(), "root");
  const [input, output] = [root.child("in"), root.child("out")];
  for (const file of victim ? fs.readdirSync(source) : [])
    await input.child(file).write(fs.readFileSync(path.join(source, file)), { sync: false });
  const run = async (bytes) => {
    await (victim ? input.child(victim) : input).write(bytes, { sync: false });
    await convertPlaces(input, output, { to: "torch", overwrite: true, memory: 2 ** 16, ...options });
    return readAll(await output.open());
  };
  const original = fs.readFileSync(path.join(source, victim));
  const intact = await run(original);
  const random = seeded(original.length);
  const outcomes = { same: 0, different: 0, refused: 0 };
  for (let trial = 0; trial < TRIALS; trial++) {
    const [at, bytes] = [random.int(0, original.length - 1), Buffer.from(original)];
    bytes[at] ^= 1 << random.int(0, 7);
    try {
      outcomes[intact.equals(await run(trial % 10 === 0 ? original.subarray(0, at) : bytes)) ? "same" : "different"]++;
    } catch (error) {
      assert(error instanceof RestitchError && error.file, `byte ${at}: ${error.stack}`);
      outcomes.refused++;
    }
  }
  return outcomes;
}

const TRIALS = Number(process.env.RESTITCH_TRIALS ?? 60);

test.each([
  ["torch-save/tied-state-dict", ""],
  ["dcp/strided-items", "__0_0.distcp"],
  ["dcp/mesh-2d-tiles", "__3_0.distcp"],
  ["dcp/objects", "__0_0.distcp"],
  ["dcp/zstd", "__0_0.distcp"],
])("no flipped bit of %s %s changes the output unnoticed", async (name, victim) => {
  const { different, refused } = await outcomesOf(name, victim);
  expect([different, refused > 0]).toEqual([0, true]);
});

test.each([
  ["dcp/objects", ".metadata"],
  ["dcp/safetensors-items", "__0_0.distcp"],
  ["torch-save/legacy", ""],
  ["torch-save/python-objects", ""],
  ["torch-save/views", ""],
])("damage to %s %s that no checksum sees never crashes", async (name, victim) => {
  expect((await outcomesOf(name, victim, { check: false })).refused).toBeGreaterThan(0);
});
