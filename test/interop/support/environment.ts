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

const pinsOf = (name: string, file: string): string =>
  fileURLToPath(new URL(`../environments/${name}/${file}`, import.meta.url));

const run = (command: string, ...args: string[]) =>
  promisify(execFile)(command, args, { maxBuffer: 2 ** 28, env: { ...process.env, PYTHONNOUSERSITE: "1" } });

/** The folder of a pinned Python environment, which is built on first use. */
export function environment(name: EnvironmentName): Promise<string> {
  const [conda, pip] = [pinsOf(name, "conda.txt"), pinsOf(name, "pip.txt")];
  return builtOnce(name, [conda, pip], (prefix) => install(prefix, conda, pip));
}

/**
 * A folder of packages to put ahead of an environment's own on PYTHONPATH: other versions, or further packages, without
 * a second copy of torch. They are pinned in ../environments/NAME/pip.txt, and installed on first use.
 */
export async function overlay(name: string, base: EnvironmentName = "torch"): Promise<string> {
  const [python, pip] = [path.join(await environment(base), "bin", "python"), pinsOf(name, "pip.txt")];
  return builtOnce(name, [pinsOf(base, "conda.txt"), pip], (target) =>
    run(python, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, "-r", pip),
  );
}

/**
 * An environment cannot be moved, so each builder works in a folder of its own and then publishes a link to it.
 * The link exists only for a whole environment, and of two builders at once only one can make it.
 */
async function builtOnce(name: string, pins: string[], build: (folder: string) => Promise<unknown>): Promise<string> {
  const hash = pins.reduce((sum, file) => sum.update(fs.readFileSync(file)), createHash("sha256")).digest("hex");
  const link = path.join(CACHE, "python", `${name}-${hash.slice(0, 12)}`);
  if (fs.existsSync(link)) return fs.realpathSync(link);

  fs.mkdirSync(path.dirname(link), { recursive: true });
  const workshop = fs.mkdtempSync(`${link}.`);
  const prefix = path.join(workshop, "env");
  process.stderr.write(`Building the Python environment "${name}" in ${prefix}. This happens once.\n`);
  try {
    await build(prefix);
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
