// Bundles the command line and the worker from tsc's output. Loading one CommonJS file, whose parts run only when they
// are first needed, takes a fraction of the time that a hundred ES modules do.
import fs from "node:fs";
import { pathToFileURL } from "node:url";
import v8 from "node:v8";
import { build } from "esbuild";
import { bytecodeFile, compileBundle } from "../dist/cli/bytecode.js";

fs.rmSync("dist/bin", { recursive: true, force: true });

const forNode = {
  outdir: "dist/bin",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  packages: "external",
  platform: "node",
  target: "node20.19",
  format: "cjs",
  // Modules that find files by their own URL lie one folder below dist/, as the bundles do.
  define: { "import.meta.url": "bundleUrl" },
  logLevel: "warning",
};

await build({
  ...forNode,
  entryPoints: { restitch: "dist/cli/launch.js", worker: "dist/engine/worker.js" },
  banner: { js: '"use strict";\nconst bundleUrl = require("node:url").pathToFileURL(__filename).href;' },
});

// The launcher gives this one `require` and `bundleUrl`; a script has no `import()`.
await build({ ...forNode, entryPoints: ["dist/cli/main.js"], supported: { "dynamic-import": false } });

// The script and the styles of the page that `inspect --html` writes.
await build({
  entryPoints: ["src/cli/page/main.ts", "src/cli/page/page.css"],
  outdir: "dist/bin",
  entryNames: "page",
  bundle: true,
  minify: true,
  target: "es2022",
  logLevel: "warning",
});

// V8 compiles a function on its first call, and saves only what it has compiled.
const main = pathToFileURL("dist/bin/main.cjs");
v8.setFlagsFromString("--no-lazy");
const script = compileBundle(main);
v8.setFlagsFromString("--lazy");
fs.writeFileSync(bytecodeFile(main), script.createCachedData());
