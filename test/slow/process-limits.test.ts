// V8 ends a process that runs out of heap or of address space. A job must do with less, or refuse before that.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { sparseSafetensors } from "../support/checkpoints.ts";
import { CLI, start } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";

test.each([
  ["dcp", 2 ** 20],
  ["paddle", 200],
])("a plan for %s on %i ranks that outgrows the heap is refused", async (to, ranks) => {
  const folder = scratch();
  const lengths = Object.fromEntries(Array.from({ length: 1000 }, (_, index) => [`w${index}`, 200]));
  const source = sparseSafetensors(path.join(folder, "source.safetensors"), lengths);
  const args = ["convert", source, path.join(folder, "out"), "--to", to, "--ranks", ranks, "--dry-run"];
  const { status, stderr } = await start(args, { NODE_OPTIONS: "--max-old-space-size=96" }).ended;
  expect(stderr).toMatch(/does not fit in Node's heap of 96 MB.*--max-old-space-size/);
  expect(status).toBe(2);
});

test.each([2, 4, 12])("under `ulimit -v` of %i GB, a job does with the threads that fit", (gigabytes) => {
  const folder = scratch();
  const source = sparseSafetensors(path.join(folder, "source.safetensors"), { w: 2 ** 27 });
  const output = path.join(folder, "out.pt");
  const command = [process.execPath, CLI, "convert", source, output, "--threads", "32", "--no-sync"];
  const { status } = spawnSync("sh", ["-c", `ulimit -c 0; ulimit -v ${gigabytes * 1e6}; exec "$@"`, "sh", ...command]);
  expect(status).toBe(0);
  expect(fs.statSync(output).size).toBeGreaterThan(2 ** 27);
});
