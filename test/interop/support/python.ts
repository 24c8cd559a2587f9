import { spawn } from "node:child_process";
import path from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { type EnvironmentName, environment, overlay } from "./environment.ts";

const SERVER = fileURLToPath(new URL("serve.py", import.meta.url));
/** Relative script paths start here, and any script can import the modules here. */
const MODULES = fileURLToPath(new URL("../python", import.meta.url));
const LOG_TAIL = 20_000;

export interface PythonOptions {
  /** "torch" by default. */
  environment?: EnvironmentName;
  /** A folder of ../environments whose packages are laid over the environment's. */
  overlay?: string;
  /** More environment variables. */
  env?: Record<string, string>;
}

async function start(args: string[], options: PythonOptions) {
  const bin = path.join(await environment(options.environment ?? "torch"), "bin");
  const packages = options.overlay ? [await overlay(options.overlay, options.environment)] : [];
  const child = spawn(path.join(bin, "python"), args, {
    env: {
      ...process.env,
      PATH: `${bin}${path.delimiter}${process.env.PATH}`,
      PYTHONPATH: [MODULES, ...packages].join(path.delimiter),
      PYTHONNOUSERSITE: "1",
      // A process that has started OpenMP threads cannot fork safely.
      OMP_NUM_THREADS: "1",
      MKL_NUM_THREADS: "1",
      TOKENIZERS_PARALLELISM: "false",
      DS_ACCELERATOR: "cpu",
      MASTER_ADDR: "127.0.0.1",
      GLOO_SOCKET_IFNAME: process.platform === "darwin" ? "lo0" : "lo",
      ...options.env,
    },
  });
  // A process that has died is reported by its exit status and log, not by a broken pipe.
  child.stdin.on("error", () => {});
  let log = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    log = (log + text).slice(-LOG_TAIL);
  });
  const exited = new Promise<number | string>((resolve, reject) => {
    child.on("error", reject).on("close", (code, signal) => resolve(code ?? signal));
  });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  return { child, lines, exited, log: () => log };
}

/** Runs `python ...args`, which must succeed, and returns what it printed on stdout. */
export async function runPython(args: string[], options: PythonOptions = {}): Promise<string> {
  const { child, lines, exited, log } = await start(args, options);
  child.stdin.end();
  const output = [];
  for await (const line of lines) output.push(line);
  const status = await exited;
  if (status !== 0) throw new Error(`python ${args.join(" ")} exited with ${status}:\n${output.join("\n")}\n${log()}`);
  return output.join("\n");
}

/**
 * The functions of a Python file, callable from here. The file is imported once, on the first call, because importing
 * a framework takes longer than most checks. Every call then runs in fresh forks, so calls share no state.
 *
 *     const fsdp = pythonModule("fsdp.py");
 *     afterAll(fsdp.close);
 *     const loss = await fsdp.call("train", { folder, steps: 2 }, { ranks: 4 });
 */
export function pythonModule(script: string, options: PythonOptions = {}) {
  let server: ReturnType<typeof start> | undefined;
  return {
    /**
     * Calls a function with keyword arguments, and returns its result through JSON. With `ranks` it runs on that many
     * ranks of a gloo group, and the result is rank 0's. An exception on any rank is thrown here.
     */
    async call(name: string, keywords: object = {}, { ranks }: { ranks?: number } = {}) {
      server ??= start([SERVER, path.resolve(MODULES, script)], options);
      const { child, lines, exited, log } = await server;
      child.stdin.write(`${JSON.stringify({ name, keywords, ranks })}\n`);
      const reply = await lines.next();
      if (reply.done) throw new Error(`${script} exited with ${await exited}:\n${log()}`);
      const { result, error } = JSON.parse(reply.value);
      if (error) throw new Error(`${name} of ${script} failed: ${error}\nPython's last output:\n${log().slice(-2000)}`);
      return result;
    },
    async close(): Promise<void> {
      const running = await server?.catch(() => undefined);
      server = undefined;
      // Python does not see a signal that comes just before it begins to wait for input.
      running?.child.stdin.end();
      running?.child.kill();
      await running?.exited;
    },
  };
}
