// The Python package as a user gets it: built and installed outside the checkout, with no Node on the PATH.
import { execFile, execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { environment } from "../interop/support/environment.ts";
import { startMemoryS3 } from "../s3/memory-server.ts";
import { BUCKET, environmentFor } from "../s3/server.ts";
import { expectTensors, fixture, readJson } from "../support/fixtures.ts";
import { CHECKOUT, copyRepository } from "./repository.ts";
import { type Kill, lifeOf } from "./torchrun.ts";

const root = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-wheel-"));
const [repository, bin] = [path.join(root, "repository"), path.join(root, "venv/bin")];
const { source, tensors } = fixture("dcp/zstd");
let s3;

async function run(command, ...args) {
  const env = { ...process.env, ...environmentFor(s3.endpoint), PATH: bin, PYTHONPATH: "", NODE_PATH: "" };
  return (await promisify(execFile)(path.join(bin, command), args, { cwd: root, env })).stdout;
}

beforeAll(async () => {
  s3 = await startMemoryS3();
  copyRepository(repository);
  execFileSync(path.join(await environment("torch"), "bin/python"), ["-m", "venv", path.dirname(bin)]);
  for (const tool of ["git", "sh", "uname"])
    fs.symlinkSync(execFileSync("which", [tool], { encoding: "utf8" }).trim(), path.join(bin, tool));
});

afterAll(() => {
  s3?.stop();
  fs.rmSync(root, { recursive: true, force: true });
});

/** `pip install ./python` is these two steps in one. */
async function built() {
  await run("pip", "wheel", "--no-deps", "--wheel-dir", "wheels", path.join(repository, "python"));
  const { version } = readJson(path.join(CHECKOUT, "package.json"));
  return `wheels/restitch_checkpoint-${version}-py3-none-any.whl`;
}

const PROGRAM = `
import hashlib, importlib.util, json, pathlib, sys
import restitch_checkpoint as rc

assert importlib.util.find_spec("torch") is None
assert pathlib.Path(rc.__file__).with_name("py.typed").exists()
rc.convert(sys.argv[1], "out.pt", overwrite=True, threads=2)
assert rc.verify("out.pt").ok
with rc.open("out.pt") as checkpoint:
    arrays = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
print(json.dumps({
    name: {"dtype": str(it.dtype), "shape": it.shape, "sha256": hashlib.sha256(it.tobytes()).hexdigest()}
    for name, it in arrays.items()
}))`;

const [STEPS, SAVE_EVERY, ELSEWHERE] = [120, 2, 20];
/** A save is handed over after each even step, and written during the next two. */
const KILLS: Kill[] = [
  { victim: "machine", steps: 2, delayMs: 30 },
  { victim: "job", steps: 5, delayMs: 0 },
  { victim: "rank", steps: 4, delayMs: 5 },
  { victim: "machine", steps: 5, delayMs: 0 },
  { victim: "job", steps: 2, delayMs: 0 },
  { victim: "machine", steps: 3, delayMs: 20 },
  { victim: "rank", steps: 3, delayMs: 0 },
  { victim: "job", steps: 4, delayMs: 40 },
];

async function killAndResume() {
  const torchrun = path.join(await environment("torch"), "bin/torchrun");
  const packages = (await run("python", "-c", "import site; print(site.getsitepackages()[0])")).trim();
  const env = { PATH: bin, PYTHONPATH: packages, OMP_NUM_THREADS: "1", GLOO_SOCKET_IFNAME: "lo" };
  const example = path.join(repository, "examples/fsdp2.py");
  const life = (folder: string, ranks: number, steps: number, kill?: Kill) => {
    const flags = [`--dir=${folder}`, `--steps=${steps}`, `--save-every=${SAVE_EVERY}`];
    return lifeOf(torchrun, [`--nproc-per-node=${ranks}`, example, ...flags], { cwd: root, env }, kill);
  };
  const savedBefore = (step: number): number => step - 1 - ((step - 1) % SAVE_EVERY);

  const wanted = await life("unbroken", 2, STEPS);
  let [safe, last] = [0, 0];
  const expectResumed = ([first]: Iterable<number>): void => {
    expect(first).toBeGreaterThan(safe);
    expect(first).toBeLessThanOrEqual(last + 1);
    safe = first - 1;
  };
  for (const kill of KILLS) {
    const losses = await life("run", 2, STEPS, kill);
    expectResumed(losses.keys());
    for (const [step, loss] of losses) expect(loss, `step ${step}`).toBe(wanted.get(step));
    last = Math.max(...losses.keys());
    // A save that was handed over is lost only with its sidecars, and by then the one before it has committed.
    safe = Math.max(safe, savedBefore(last) - (kill.victim === "machine" ? SAVE_EVERY : 0));
  }
  const end = savedBefore(last) + ELSEWHERE;
  const losses = await life("run", 3, end);
  expectResumed(losses.keys());
  for (const [step, loss] of losses) expect(Math.abs(loss - wanted.get(step)), `step ${step}`).toBeLessThan(1e-4);
  const kept = [2, 1, 0].map((back) => `iter_${String(end - back * SAVE_EVERY).padStart(7, "0")}`);
  expect(fs.readdirSync(path.join(root, "run")).sort()).toEqual([...kept, "latest_checkpointed_iteration.txt"]);
}

describe.each([
  ["a wheel built from the folder", built],
  ["a git URL", () => `git+file://${repository}#subdirectory=python`],
])("installed from %s", (_, specifier) => {
  beforeAll(async () => {
    await run("pip", "install", "--no-compile", await specifier());
    return () => run("pip", "uninstall", "--yes", "restitch-checkpoint");
  });

  test("the command converts to S3 and reads from it", async () => {
    const object = `s3://${BUCKET}/out.safetensors`;
    await run("restitch", "convert", source, object, "--overwrite");
    expectTensors(JSON.parse(await run("restitch", "inspect", object, "--json", "--hash")).tensors, tensors);
  });

  test("the package converts, and reads into numpy", async () => {
    const plain = fixture("dcp/fsdp2-tp-llama");
    expectTensors(JSON.parse(await run("python", "-c", PROGRAM, plain.source)), plain.tensors);
  });

  if (specifier === built) test("the example under torchrun is killed again and again, and resumes", killAndResume);
});
