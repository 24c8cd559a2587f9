import { spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { LAUNCHERS } from "../support/launchers.ts";

export const FAMILIES = Object.keys(LAUNCHERS);

/** Test options for a family. Under MPICH, about one launch in 13 on a busy machine crashes, in `MPI_Init_thread` or at exit. */
export const optionsFor = (family) => ({ retry: family === "MPICH" ? 2 : 0 });

/**
 * Runs a script (a path or a file URL, TypeScript or not) on `ranks` ranks, and resolves when the launcher ends.
 * `lines` holds the lines of stdout that are JSON objects, parsed; `onLine` sees each as it comes. It rejects if the
 * launcher is missing, or has to be stopped after `limit` milliseconds.
 */
export async function mpirun(family, ranks, script, { args = [], env = {}, limit = 120_000, onLine } = {}) {
  const file = script instanceof URL ? fileURLToPath(script) : script;
  const [launcher, ...flags] = [...LAUNCHERS[family], "-n", String(ranks)];
  const node = [process.execPath, ...(file.endsWith(".ts") ? ["--import", "tsx"] : []), file, ...args.map(String)];
  const child = spawn(launcher, [...flags, ...node], {
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
    timeout: limit,
  });
  const result = { stdout: "", stderr: "", lines: [] };
  let unfinished = "";
  child.stdout.setEncoding("utf8").on("data", (text) => {
    result.stdout += text;
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => /^\{.*\}$/.test(line))) {
      result.lines.push(JSON.parse(line));
      onLine?.(result.lines.at(-1));
    }
  });
  child.stderr.setEncoding("utf8").on("data", (text) => {
    result.stderr += text;
  });
  const [status, signal] = await once(child, "close").catch((cause) => {
    throw new Error(`${launcher} did not start. Install openmpi-bin and mpich`, { cause });
  });
  if (child.killed) throw new Error(`${launcher} still ran after ${limit} ms:\n${result.stdout}\n${result.stderr}`);
  return { ...result, status: status ?? signal };
}
