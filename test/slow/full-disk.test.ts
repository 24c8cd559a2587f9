// A file system that really runs out of room: a small tmpfs, in a mount namespace of the test's own.
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import path from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { convert } from "../../src/index.ts";
import { counting, saveSafetensors } from "../support/checkpoints.ts";
import { CLI } from "../support/cli.ts";
import { sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const [PAGE, MB] = [4096, 2 ** 20];
const LIBRARY = new URL("../../dist/index.js", import.meta.url);

async function smallDisk() {
  const root = scratch();
  const script = 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && exec cat';
  const holder = spawn("unshare", ["--map-root-user", "--mount", "sh", "-c", script, root]);
  onTestFinished(() => void holder.kill());
  const [said] = await Promise.race([once(holder.stdout, "data"), once(holder.stderr, "data")]);
  expect(String(said)).toBe("mounted\n");
  const view = `/proc/${holder.pid}/root${root}`;
  const filler = path.join(view, "filler");
  const enter = ["--target", `${holder.pid}`, "--user", "--mount", "--preserve-credentials", process.execPath];
  return {
    root,
    node: (...args) => spawnSync("nsenter", [...enter, ...args], { encoding: "utf8" }),
    leave(room) {
      fs.rmSync(filler, { force: true });
      const { bavail, bsize } = fs.statfsSync(view);
      fs.writeFileSync(filler, Buffer.alloc(bavail * bsize - room));
    },
    content: () =>
      fs
        .readdirSync(view, { recursive: true, encoding: "utf8" })
        .filter((name) => name !== "filler")
        .map((name) => path.join(view, name))
        .map((file) => [path.relative(view, file), fs.statSync(file).isFile() && sha256(fs.readFileSync(file))])
        .sort(),
  };
}

/** Room for nothing, for the first small files, for some of the data, and for all but the last few files. */
const ROOMS = [0, PAGE, 2 * PAGE, 8 * MB, 16 * MB, 16 * MB + 4 * PAGE];

function expectRefusals(disk, ...args) {
  const before = disk.content();
  for (const room of ROOMS) {
    disk.leave(room);
    const { status, stderr } = disk.node(...args);
    expect(stderr).toContain("no space left on the device");
    expect(status).not.toBe(0);
    expect(disk.content()).toEqual(before);
  }
  disk.leave(17 * MB);
  expect(disk.node(...args)).toMatchObject({ status: 0 });
  expect(disk.content()).not.toEqual(before);
}

test("convert on a full disk keeps the old output, and leaves nothing behind", async () => {
  const disk = await smallDisk();
  const [older, newer, output] = [path.join(scratch(), "older"), scratch(), path.join(disk.root, "out")];
  const source = await saveSafetensors(path.join(newer, "a.safetensors"), { w: counting([4, MB]) });
  await convert(source, older, { to: "dcp", dtype: "bfloat16", sync: false });
  expect(disk.node(CLI, "convert", older, output, "--to", "dcp").status).toBe(0);
  expectRefusals(disk, CLI, "convert", source, output, "--to", "dcp", "--ranks", "2", "--overwrite");
  expect(disk.node(CLI, "diff", source, output).status).toBe(0);
});

test("a save on a full disk keeps the run as it was, and prune then needs no room", async () => {
  const disk = await smallDisk();
  const run = path.join(disk.root, "run");
  const save = (iteration) => [
    "--input-type=module",
    "--eval",
    `import { Checkpointer } from "${LIBRARY}";
     const state = { model: { w: new Float32Array(${4 * MB}) }, extraState: { iteration: ${iteration} } };
     await new Checkpointer(${JSON.stringify(run)}).save(state, { iteration: ${iteration} });`,
  ];
  expect(disk.node(...save(1))).toMatchObject({ status: 0 });
  expectRefusals(disk, ...save(2));
  disk.leave(0);
  expect(disk.node(CLI, "prune", run, "--keep", "1")).toMatchObject({ status: 0 });
  expect(disk.content().join()).not.toContain("iter_0000001");
  expect(disk.node(CLI, "verify", run).status).toBe(0);
});
