// Compiles kernels/ into TypeScript modules, so that building the package needs only tsc.
// With --check it writes nothing, and fails if a committed module is out of date.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import asc from "assemblyscript/asc";

const ROOT = join(import.meta.dirname, "..");
const FLAGS = ["-O3", "--runtime", "stub", "--noAssert"];
const MODULES = [
  {
    source: "kernels/index.ts",
    generated: "src/engine/kernels/wasm.generated.ts",
    flags: ["--enable", "simd", "--importMemory"],
  },
  { source: "kernels/records/index.ts", generated: "src/formats/dcp/records.generated.ts", flags: ["--use", "abort="] },
];

/** A decorator on a function is not TypeScript and would stop the linter, so the sources have it in a comment. */
function readSource(name, folder) {
  const path = resolve(folder, name);
  return existsSync(path) ? readFileSync(path, "utf8").replaceAll(/^\/\/ @inline$/gm, "@inline") : null;
}

async function compile({ source, flags }) {
  let binary;
  const { error } = await asc.main([source, "--baseDir", ROOT, "--outFile", "kernels.wasm", ...FLAGS, ...flags], {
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
for (const module of MODULES) {
  const text = `// Generated from kernels/ by \`npm run build:kernels\`. Do not edit.
export const WASM_BASE64: string =
  "${(await compile(module)).toString("base64")}";
`;
  if (!values.check) {
    writeFileSync(join(ROOT, module.generated), text);
  } else if (readFileSync(join(ROOT, module.generated), "utf8") !== text) {
    console.error(`${module.generated} does not match kernels/. Run npm run build:kernels and commit the result.`);
    process.exitCode = 1;
  }
}
