// Bundles the command line and the worker from tsc's output. Loading one CommonJS file, whose parts run only when they
// are first needed, takes a fraction of the time that a hundred ES modules do.
import { build } from "esbuild";

await build({
  entryPoints: { restitch: "dist/cli/main.js", worker: "dist/engine/worker.js" },
  outdir: "dist/bin",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  packages: "external",
  platform: "node",
  target: "node20.19",
  format: "cjs",
  // Modules that find files by their own URL lie one folder below dist/, as the bundles do.
  define: { "import.meta.url": "bundleUrl" },
  banner: { js: '"use strict";\nconst bundleUrl = require("node:url").pathToFileURL(__filename).href;' },
  logLevel: "warning",
});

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
