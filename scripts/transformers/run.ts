// Runs a script of this folder in the pinned Python environment: run.ts SCRIPT [ARGUMENT...]
import { spawnSync } from "node:child_process";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { environment } from "../../test/interop/support/environment.ts";

const [script, ...args] = process.argv.slice(2);
const python = path.join(await environment("torch"), "bin", "python");
// Some default configs reach for the Hub.
const env = { ...process.env, HF_HUB_OFFLINE: "1", OMP_NUM_THREADS: "1" };
const file = fileURLToPath(new URL(script, import.meta.url));
process.exitCode = spawnSync(python, ["-B", file, ...args], { env, stdio: "inherit" }).status ?? 1;
