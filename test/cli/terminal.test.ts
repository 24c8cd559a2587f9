// Names come from files. No command may let one steer the terminal, or begin a line of its own.
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { counting, flipBit, saveTorch } from "../support/checkpoints.ts";
import { start } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";

const NAME = "a\x1b[2J\x07\r\b\x7f\x9b\u202e\nforged";

async function damagedAndSound() {
  const folder = path.join(scratch(), NAME);
  const [a, b] = await Promise.all(
    [1, 2].map((first) => saveTorch(`${folder}/${first}.pt`, { [NAME]: counting([2], first), [`${NAME}!`]: NAME })),
  );
  flipBit(a, fs.readFileSync(a).indexOf(Buffer.from(Float32Array.of(1, 2).buffer)));
  return { a, b, folder };
}

test.each([
  ["inspect", ({ b }) => [b, "--shards"]],
  ["show", ({ b }) => [b, NAME, `${NAME}!`]],
  ["convert", ({ b, folder }) => [b, `${folder}/out.safetensors`]],
  ["convert", ({ a, folder }) => [a, `${folder}/out.safetensors`, "--verbose"]],
  ["verify", ({ a }) => [a]],
  ["diff", ({ a, b }) => [a, b]],
  ["latest", ({ folder }) => [folder]],
  ["prune", ({ folder }) => [folder, "--keep", NAME.split("\n")[0]]],
])("%s prints control characters as escapes (%#)", async (command, args) => {
  const { stdout, stderr } = await start([command, ...args(await damagedAndSound())]).ended;
  expect(stdout + stderr).toContain("a\\u001b[2J");
  expect(stdout + stderr).not.toMatch(/(?!\n)[\p{Cc}\u202e]|^forged/mu);
});

test("JSON escapes them too, and reads back as the true name", async () => {
  const { stdout } = await start(["inspect", (await damagedAndSound()).b, "--json"]).ended;
  expect(stdout).toMatch(/^[ -~\n]+$/);
  expect(Object.keys(JSON.parse(stdout).tensors)).toEqual([NAME]);
});
