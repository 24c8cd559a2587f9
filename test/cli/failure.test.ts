// A command that fails, or that cannot print, still ends with our own message and exit code.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { attempt, CLI, start } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const { source } = fixture("hf/llama-gqa");

test("with --json, an error is also JSON on stdout", () => {
  const { status, stdout, stderr } = attempt("show", source, "head.weight", "--json");
  const { error } = JSON.parse(stdout);
  expect(error).toMatchObject({ code: "not-found", file: source, tensor: "head.weight" });
  expect(error.hint).toContain("lm_head");
  expect([status, stderr]).toEqual([2, `restitch: ${error.message}\n`]);
});

test("so is a mistake in the usage", () => {
  const { status, stdout } = attempt("inspect", source, "--nonsense", "--json");
  expect(JSON.parse(stdout).error).toMatchObject({ code: "usage", message: "unknown option '--nonsense'", file: null });
  expect(status).toBe(2);
});

test("a closed stderr changes neither the job nor its exit code", async () => {
  const output = path.join(scratch(), "out.safetensors");
  const jobs = [start(["convert", source, output, "--no-sync"]), start(["verify", `${output}.missing`])];
  for (const { child, ended } of jobs) {
    ended.catch(() => {});
    child.stderr.destroy();
  }
  const exits = jobs.map(({ child }) => new Promise((resolve) => child.on("exit", resolve)));
  expect(await Promise.all(exits)).toEqual([0, 2]);
  expect(fs.existsSync(output)).toBe(true);
});

test("a result that a full disk cuts short is a failure", () => {
  const script = `ulimit -f 1; exec "$@" > ${path.join(scratch(), "result.json")}`;
  const args = ["-c", script, "sh", process.execPath, CLI, "inspect", source, "--json"];
  const { status, stderr } = spawnSync("sh", args, { encoding: "utf8" });
  expect(stderr).toMatch(/^restitch: standard output: the file is too large/);
  expect(status).toBe(2);
});
