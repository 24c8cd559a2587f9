import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { parseSize } from "../../src/cli/arguments.ts";
import { describeProgress } from "../../src/cli/progress.ts";
import { along, counting, saveDcp } from "../support/checkpoints.ts";
import { attempt, CLI, restitch } from "../support/cli.ts";
import { sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const saved = (more = {}) =>
  saveDcp(
    scratch(),
    {
      model: Object.fromEntries([0, 1, 2].map((layer) => [`layers.${layer}.weight`, counting([2, 3], layer)])),
      optimizer: { state: { "layers.0.weight": { exp_avg: counting([2, 3]) } } },
      step: 40,
      ...more,
    },
    along(0, 2),
  );

test("inspect opens with a summary, and folds repeated layers", async () => {
  const source = await saved();
  expect(restitch("inspect", source).replace(/ +/g, " ").split("\n")).toEqual([
    source,
    "dcp, step 40, 2 ranks, 18 parameters, 96 B",
    " weights 72 B 3 tensors float32",
    " optimizer 24 B 1 tensor float32",
    " 1 object",
    "",
    "model.layers.{0..2}.weight float32 [2, 3] x3 72 B",
    "optimizer.state.layers.0.weight.exp_avg float32 [2, 3] 24 B",
    "",
    "step 40",
    "",
  ]);
});

test("inspect --json gives what matches, in values that JSON can hold", async () => {
  const source = await saved({ odd: [Number.NaN, 2n ** 64n] });
  const seen = JSON.parse(restitch("inspect", source, "*.2.*", "odd", "--json", "--hash", "--shards"));
  expect(seen).toMatchObject({ format: "dcp", step: 40, ranks: 2, objects: { odd: ["NaN", "18446744073709551616"] } });
  expect(seen.tensors).toEqual({
    "model.layers.2.weight": {
      dtype: "float32",
      shape: [2, 3],
      sha256: sha256(Float32Array.of(2, 3, 4, 5, 6, 7)),
      shards: [0, 1].map((rank) => ({ offset: [rank, 0], size: [1, 3], file: `__${rank}_0.distcp` })),
    },
  });
});

test("a name cannot steer the terminal", async () => {
  expect(restitch("inspect", await saved({ "\x1b[2Jname": 1 }))).toContain("\\u001b[2Jname");
});

test("show prints slices, objects and statistics", async () => {
  const [source, name] = [await saved(), "model.layers.1.weight"];
  expect(restitch("show", source, `${name}[:, -2:]`, "step")).toBe(
    `${name}[:, -2:]  float32  [2, 2]\n[[2, 3],\n [5, 6]]\nstep  40\n`,
  );
  expect(JSON.parse(restitch("show", source, name, "--stats", "--json"))[name].stats).toMatchObject({
    count: 6,
    min: 1,
    max: 6,
    mean: 3.5,
    std: expect.closeTo(Math.sqrt(3.5)),
  });
});

test("convert puts its result on stdout, and what it left out on stderr", async () => {
  const [source, output] = [await saved(), path.join(scratch(), "out.safetensors")];
  const planned = attempt("convert", source, output, "--weights-only", "--dry-run");
  expect(planned.stdout).toMatch(/^Would write \S+: safetensors, 1 file/);
  expect(planned.stderr).toContain("left out 1 tensor (optimizer state): optimizer.state.layers.0.weight.exp_avg\n");
  const result = JSON.parse(restitch("convert", source, output, "--dtype", "bf16", "--json"));
  expect(result).toMatchObject({
    from: "dcp",
    to: "safetensors",
    files: [{ name: "out.safetensors", bytes: fs.statSync(output).size }],
    omitted: [{ name: "step", kind: "object" }],
  });
});

test("a failure exits with 2 and one line, and only --verbose adds the stack", () => {
  const missing = path.join(scratch(), "none");
  const stderr = `restitch: ${missing}: no such file or folder\n`;
  expect(attempt("inspect", missing)).toMatchObject({ status: 2, stdout: "", stderr });
  expect(attempt("inspect", missing, "--verbose").stderr).toMatch(/\n +at /);
  expect(attempt("convert", missing, missing, "--memory", "lots")).toMatchObject({ status: 2, stdout: "" });
});

test("a reader that closes the pipe early is no failure", async () => {
  const source = await saved({ long: "x".repeat(2 ** 20) });
  const script = 'set -o pipefail; "$@" | head -c 1';
  const command = [process.execPath, CLI, "inspect", source, "--json"];
  expect(spawnSync("bash", ["-c", script, "bash", ...command], { encoding: "utf8" })).toMatchObject({
    status: 0,
    stdout: "{",
    stderr: "",
  });
});

test("sizes are decimal unless they say otherwise", () => {
  expect(["100", "8KB", "1.5 gb", "64MiB"].map(parseSize)).toEqual([100, 8000, 1.5e9, 2 ** 26]);
});

test("progress shows the rate and the time left", () => {
  expect(describeProgress({ bytesDone: 1e9, bytesTotal: 4e9 }, 30_000)).toBe("1 GB of 4 GB, 33.3 MB/s, 1m 30s left");
});
