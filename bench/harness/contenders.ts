import { spawnSync } from "node:child_process";
import { fileURLToPath } from "node:url";
import { type PythonOptions, pythonModule } from "../../test/interop/support/python.ts";
import { CLI } from "../../test/support/cli.ts";
import type { Contender, Paths, Sample } from "./job.ts";

const REPORT_PEAK = fileURLToPath(new URL("report-peak.cjs", import.meta.url));

/** Times a whole process, which must succeed. */
export function timeProcess(command: string, args: string[]): Sample {
  // Loading extra certificates can add 0.2 s to the start of Node.
  const { NODE_EXTRA_CA_CERTS, ...env } = process.env;
  const start = performance.now();
  const { error, status, signal, output } = spawnSync(command, args, {
    env,
    encoding: "utf8",
    maxBuffer: 2 ** 28,
    stdio: ["ignore", "pipe", "pipe", "pipe"],
  });
  const seconds = (performance.now() - start) / 1000;
  if (error) throw error;
  const [, stdout, stderr, peak] = output;
  if (status !== 0) throw new Error(`${command} ${args.join(" ")} exited with ${status ?? signal}:\n${stderr}`);
  return { seconds, stdout, peakBytes: peak ? Number(peak) : undefined };
}

/** Times a whole Node process, and takes its peak memory. */
export function timeNode(args: string[]): Sample {
  return timeProcess(process.execPath, ["--require", REPORT_PEAK, ...args]);
}

/** The built CLI, as a whole process. */
export function restitch(args: (paths: Paths) => string[]): Contender {
  return { name: "restitch", run: async (paths) => timeNode([CLI, ...args(paths)]) };
}

/** `restitch convert --no-sync`, from the source to the output. */
export function convert(...flags: string[]): Contender {
  return restitch(({ source, output }) => ["convert", source, output, "--no-sync", ...flags]);
}

export const cp: Contender = {
  name: "`cp -r`",
  run: async ({ source, output }) => timeProcess("cp", ["-r", source, output]),
};

export const cpAndSync: Contender = {
  name: "`cp -r`, `sync`",
  run: async ({ source, output }) => timeProcess("sh", ["-c", 'cp -r "$0" "$1" && sync', source, output]),
};

export const bareNode: Contender = {
  name: "bare Node start",
  run: async () => timeProcess(process.execPath, ["-e", ""]),
};

const modules: ReturnType<typeof pythonModule>[] = [];

/** A file of ../python, started on first use and stopped when the benchmark ends. */
export function python(file: string, options?: PythonOptions) {
  const module = pythonModule(fileURLToPath(new URL(`../python/${file}`, import.meta.url)), options);
  modules.push(module);
  return {
    call: module.call,
    /** A function that takes `source`, `output` and `keywords`, and returns its own time in seconds. */
    peer(name: string, call: string, keywords: object = {}, group: { ranks?: number } = {}): Contender {
      const run = async ({ source, output }: Paths) => ({
        seconds: await module.call(call, { source, output, ...keywords }, group),
      });
      return { name, run, slow: true };
    },
  };
}

export async function stopPython(): Promise<void> {
  await Promise.all(modules.map((module) => module.close()));
}
