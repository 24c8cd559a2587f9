// Compiles kernels/ into a TypeScript module, so that building the package needs only tsc.
// With --check it writes nothing, and fails if the committed module is out of date.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import asc from "assemblyscript/asc";

const ROOT = join(import.meta.dirname, "..");
const GENERATED = "src/engine/kernels/wasm.generated.ts";
const FLAGS = ["-O3", "--runtime", "stub", "--enable", "simd", "--importMemory", "--noAssert"];

/** A decorator on a function is not TypeScript and would stop the linter, so the sources have it in a comment. */
function readSource(name, folder) {
  const path = resolve(folder, name);
  return existsSync(path) ? readFileSync(path, "utf8").replaceAll(/^\/\/ @inline$/gm, "@inline") : null;
}

async function compile() {
  let binary;
  const { error } = await asc.main(["kernels/index.ts", "--baseDir", ROOT, "--outFile", "kernels.wasm", ...FLAGS], {
    stderr: process.stderr,
    readFile: readSource,
    writeFile: (_name, contents) => {
      binary = Buffer.from(contents);
    },
  });
  if (error) throw error;
  return binary;
}

const { values } = parseArgs({ options: { check: { type: "boolean" } } });
const text = `// Generated from kernels/ by \`npm run build:kernels\`. Do not edit.
export const WASM_BASE64: string =
  "${(await compile()).toString("base64")}";
`;

if (!values.check) {
  writeFileSync(join(ROOT, GENERATED), text);
} else if (readFileSync(join(ROOT, GENERATED), "utf8") !== text) {
  console.error(`${GENERATED} does not match kernels/. Run npm run build:kernels and commit the result.`);
  process.exitCode = 1;
}
