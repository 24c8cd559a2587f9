import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

/** A folder of ../environments, holding conda.txt (from conda-forge) and pip.txt. */
export type EnvironmentName = "torch" | "paddle";

/** Where things that are slow to make are kept, outside the checkout. */
export const CACHE = path.join(process.env.XDG_CACHE_HOME || path.join(os.homedir(), ".cache"), "restitch-dev");

/**
 * The folder of a pinned Python environment, which is built on first use.
 *
 * An environment cannot be moved, so each builder works in a folder of its own and then publishes a link to it.
 * The link exists only for a whole environment, and of two builders at once only one can make it.
 */
export async function environment(name: EnvironmentName): Promise<string> {
  const [conda, pip] = ["conda.txt", "pip.txt"].map((file) =>
    fileURLToPath(new URL(`../environments/${name}/${file}`, import.meta.url)),
  );
  const pins = createHash("sha256").update(fs.readFileSync(conda)).update(fs.readFileSync(pip)).digest("hex");
  const link = path.join(CACHE, "python", `${name}-${pins.slice(0, 12)}`);
  if (fs.existsSync(link)) return fs.realpathSync(link);

  fs.mkdirSync(path.dirname(link), { recursive: true });
  const workshop = fs.mkdtempSync(`${link}.`);
  const prefix = path.join(workshop, "env");
  process.stderr.write(`Building the Python environment "${name}" in ${prefix}. This happens once.\n`);
  try {
    await install(prefix, conda, pip);
    fs.symlinkSync(prefix, link);
  } catch (error) {
    fs.rmSync(workshop, { recursive: true, force: true });
    if (!fs.existsSync(link)) {
      throw new Error(`Cannot build the Python environment "${name}": ${error.message}`, { cause: error });
    }
  }
  return fs.realpathSync(link);
}

async function install(prefix: string, conda: string, pip: string): Promise<void> {
  const run = (command: string, ...args: string[]) =>
    promisify(execFile)(command, args, { maxBuffer: 2 ** 28, env: { ...process.env, PYTHONNOUSERSITE: "1" } });
  try {
    await run("micromamba", "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", "-f", conda);
  } catch (error) {
    if (error.code !== "ENOENT") throw error;
    throw new Error("micromamba is not on the PATH. Install it (see mamba.readthedocs.io) and run this again.");
  }
  const python = path.join(prefix, "bin", "python");
  // Left to resolve dependencies, pip may replace torch with a CUDA build of several gigabytes.
  await run(python, "-m", "pip", "install", "--no-deps", "-r", pip);
  await run(python, "-m", "pip", "check").catch((error) => {
    throw new Error(`the pins in ${pip} are incomplete or in conflict:\n${error.stdout}`);
  });
}
