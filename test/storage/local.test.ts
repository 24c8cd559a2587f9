import fs from "node:fs";
import os from "node:os";
import { expect, test } from "vitest";
import { localStorage } from "../../src/storage/local.ts";
import { locate } from "../../src/storage/locate.ts";
import { scratch } from "../support/scratch.ts";
import { readConformance, writeConformance } from "./conformance.ts";

readConformance(() => locate(scratch()));
writeConformance(() => locate(scratch()));

const isOnExt4 = process.platform === "linux" && fs.statfsSync(os.tmpdir()).type === 0xef53;

test.runIf(isOnExt4)("a large file has its blocks from the start, and its size only once it is written", async () => {
  const file = `${scratch()}/large`;
  await (await localStorage.create(file, 2 ** 26, { sync: false })).finish();
  const { size, blocks } = fs.statSync(file);
  expect([size, 512 * blocks >= 2 ** 26]).toEqual([0, true]);
});
