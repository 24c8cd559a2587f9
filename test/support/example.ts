// Runs examples/train.ts, which is bundled first so that a test can afford to start it a hundred times.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import { fileURLToPath } from "node:url";
import { buildSync } from "esbuild";
import { expect } from "vitest";
import { scratch } from "./scratch.ts";

const here = (file) => fileURLToPath(new URL(file, import.meta.url));

export const EXAMPLE = here("../../examples/train.ts");

/** In `env`, these make a run die at its `point`-th change to the file system. */
export const killAt = (point) => ({ KILL_AT: point, NODE_OPTIONS: `--require ${JSON.stringify(here("kill-at.cjs"))}` });

export function bundleExample() {
  const outfile = here("../../dist/.example/train.mjs");
  buildSync({
    entryPoints: [EXAMPLE],
    outfile,
    bundle: true,
    packages: "external",
    platform: "node",
    format: "esm",
    target: "node20",
  });
  return outfile;
}

export function train(script, args, extraEnv = {}) {
  const { NODE_EXTRA_CA_CERTS, ...env } = { ...process.env, ...extraEnv };
  const loader = script.endsWith(".ts") ? ["--import", "tsx"] : [];
  const result = spawnSync(process.execPath, [...loader, script, ...args.map(String)], { env, encoding: "utf8" });
  const lines = result.stdout.split("\n").filter(Boolean);
  return { ...result, lines: lines.map((line) => JSON.parse(line)) };
}

/** The loss of each step of an unbroken run, from step 1. */
export function referenceLosses(script, ranks, steps) {
  const { lines } = train(script, ["--dir", scratch(), "--steps", steps, "--save-every", 1000, "--ranks", ranks]);
  expect(lines.map(({ step }) => step)).toEqual(Array.from({ length: steps }, (_, index) => index + 1));
  return lines.map(({ loss }) => loss);
}

/** The iteration that the tracker names, or 0. */
export function committedStep(run) {
  const tracker = `${run}/latest_checkpointed_iteration.txt`;
  return fs.existsSync(tracker) ? Number(fs.readFileSync(tracker, "utf8")) : 0;
}

/** A run went on from step `done` at least, with the reference's losses. */
export function expectContinues(lines, done, reference, tolerance = 0) {
  expect(lines[0]?.step ?? Number.POSITIVE_INFINITY).toBeGreaterThan(done);
  for (const { step, loss } of lines) expect(Math.abs(loss - reference[step - 1])).toBeLessThanOrEqual(tolerance);
}
