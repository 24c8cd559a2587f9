// Runs `python -m ...ARGS` in python/, in the pinned torch environment with pytest and mypy beside it.
import { spawnSync } from "node:child_process";
import path from "node:path";
import { CACHE, environment, overlay } from "../interop/support/environment.ts";

const PACKAGE = path.join(import.meta.dirname, "../../python");

const bin = path.join(await environment("torch"), "bin");
const python = path.join(bin, "python");
const tools = await overlay("python-tools");

const { status } = spawnSync(python, ["-m", ...process.argv.slice(2)], {
  cwd: PACKAGE,
  stdio: "inherit",
  env: {
    ...process.env,
    PATH: `${bin}${path.delimiter}${process.env.PATH}`,
    PYTHONPATH: `${PACKAGE}${path.delimiter}${tools}`,
    PYTHONNOUSERSITE: "1",
    MYPY_CACHE_DIR: path.join(CACHE, "mypy"),
    // A process that has started OpenMP threads cannot fork safely.
    OMP_NUM_THREADS: "1",
    GLOO_SOCKET_IFNAME: process.platform === "darwin" ? "lo0" : "lo",
  },
});
process.exitCode = status ?? 1;
