// The Python package as a user gets it: built and installed outside the checkout, with no Node on the PATH.
import { execFile, execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, test } from "vitest";
import { environment } from "../interop/support/environment.ts";
import { startMemoryS3 } from "../s3/memory-server.ts";
import { BUCKET, environmentFor } from "../s3/server.ts";
import { expectTensors, fixture, readJson } from "../support/fixtures.ts";
import { CHECKOUT, copyRepository } from "./repository.ts";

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
});
