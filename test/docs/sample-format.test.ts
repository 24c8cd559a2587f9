import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { buildSync } from "esbuild";
import { expect, test } from "vitest";
import { expectTensors, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { ROOT } from "./workspace.ts";

test("the format in architecture.md needs only its folder and its place in the registry", () => {
  const page = fs.readFileSync(path.join(ROOT, "docs/architecture.md"), "utf8");
  const [, code, file] = /```ts\n(\/\/ (src\/formats\/raw\/\S+)\n.*?)```/s.exec(page);
  const copy = scratch();
  for (const name of ["src", "package.json", "tsconfig.json"]) {
    fs.cpSync(path.join(ROOT, name), path.join(copy, name), { recursive: true });
  }
  fs.symlinkSync(path.join(ROOT, "node_modules"), path.join(copy, "node_modules"));
  fs.mkdirSync(path.dirname(path.join(copy, file)));
  fs.writeFileSync(path.join(copy, file), code);
  const registry = path.join(copy, "src/formats/registry.ts");
  const listed = fs.readFileSync(registry, "utf8").replace("const LISTED = [", "$& raw,");
  fs.writeFileSync(registry, `import { raw } from "./raw/format.ts";\n${listed}`);

  const node = (...args) => execFileSync(process.execPath, args, { cwd: copy, encoding: "utf8" });
  node("node_modules/typescript/bin/tsc", "--noEmit", "--incremental", "false");
  const cli = path.join(copy, "dist/bin/restitch.js");
  const entryPoints = [path.join(copy, "src/cli/main.ts")];
  buildSync({ entryPoints, outfile: cli, bundle: true, packages: "external", platform: "node", format: "esm" });

  const { source, tensors } = fixture("hf/llama-gqa");
  node(cli, "convert", source, "model.raw");
  const read = JSON.parse(node(cli, "inspect", "model.raw", "--json", "--hash"));
  expect(read.format).toBe("raw");
  expectTensors(read.tensors, tensors);
});
