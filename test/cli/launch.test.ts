import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { expect, test } from "vitest";
import { bytecodeFile } from "../../src/cli/bytecode.ts";
import { CLI, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const ROOT = fileURLToPath(new URL("../..", import.meta.url));
const node = (...args) => execFileSync(process.execPath, args, { cwd: ROOT, encoding: "utf8" });

test("Node accepts the bytecode that the build saved", () => {
  const program = `
    import fs from "node:fs";
    import { bytecodeFile, compileBundle } from "./dist/cli/bytecode.js";
    const bundle = new URL("dist/bin/main.cjs", import.meta.url);
    process.stdout.write(String(compileBundle(bundle, fs.readFileSync(bytecodeFile(bundle))).cachedDataRejected));`;
  expect(node("--input-type=module", "--eval", program)).toBe("false");
});

test.each([
  ["missing", (file) => fs.rmSync(file)],
  ["of another V8", (file) => fs.writeFileSync(file, Buffer.alloc(1024))],
])("the command line runs with its bytecode %s", (_, spoil) => {
  const copy = scratch();
  const bin = path.join(copy, "dist", "bin");
  fs.cpSync(path.dirname(CLI), bin, { recursive: true });
  for (const name of ["package.json", "node_modules"]) fs.symlinkSync(path.join(ROOT, name), path.join(copy, name));
  spoil(bytecodeFile(pathToFileURL(path.join(bin, "main.cjs"))));
  const args = ["inspect", fixture("dcp/zstd").source, "--hash"];
  expect(node(path.join(bin, path.basename(CLI)), ...args)).toBe(restitch(...args));
});
