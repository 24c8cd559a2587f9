import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

export const CLI = fileURLToPath(new URL("../../dist/bin/restitch.cjs", import.meta.url));

/** Runs the built CLI, whatever its exit code. */
export function attempt(...args) {
  return spawnSync(process.execPath, [CLI, ...args.map(String)], { encoding: "utf8", maxBuffer: 2 ** 30 });
}

/** Runs the built CLI, which must succeed, and returns what it printed on stdout. */
export function restitch(...args) {
  const { status, stdout, stderr } = attempt(...args);
  if (status !== 0) throw new Error(`restitch ${args.join(" ")} exited with ${status}: ${stderr}`);
  return stdout;
}

export const inspectJson = (target, ...flags) => JSON.parse(restitch("inspect", target, "--json", "--hash", ...flags));

/** Starts the built CLI without blocking, for tests that serve it or kill it meanwhile. */
export function start(args, env = {}) {
  const child = spawn(process.execPath, [CLI, ...args.map(String)], { env: { ...process.env, ...env } });
  const ended = Promise.all([once(child, "close"), text(child.stdout), text(child.stderr)]);
  return {
    child,
    ended: ended.then(([[status, signal], stdout, stderr]) => ({ status: status ?? signal, stdout, stderr })),
  };
}
