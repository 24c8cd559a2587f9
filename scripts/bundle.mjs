// Bundles the command line, the sidecar, the worker and the HTML page. One CommonJS file, whose parts run only when they
// are first needed, loads in a fraction of the time that hundreds of ES modules do.
import fs from "node:fs";
import { isBuiltin } from "node:module";
import path from "node:path";
import { build } from "esbuild";

/** Native code, and the AWS SDK: installed, or not, by the user. The Python wheel has no npm, and takes `--with-s3`. */
const external = Object.keys(JSON.parse(fs.readFileSync("package.json", "utf8")).optionalDependencies).filter(
  (name) => !(process.argv.includes("--with-s3") && name === "@aws-sdk/client-s3"),
);
const common = { outdir: "dist/bin", bundle: true, metafile: true, logLevel: "warning" };
const forNode = { ...common, outExtension: { ".js": ".cjs" }, platform: "node", target: "node20.19", external };

/** The libraries that the command line imports, by the name of their bundle. */
const libraries = {};

/** Gives each library a bundle of its own, so that a command parses only those that it uses. */
const librariesApart = {
  name: "libraries-apart",
  setup({ onResolve, onLoad }) {
    onResolve({ filter: /^[^./]/ }, ({ path: name, kind }) => {
      if (kind === "entry-point" || isBuiltin(name) || external.includes(name)) return undefined;
      libraries[`libraries/${name}`] = name;
      return { path: name, namespace: "library" };
    });
    onResolve({ filter: /./, namespace: "library" }, ({ path: file }) => ({ path: file, external: true }));
    // Imported through this, an ES module keeps its own default export.
    onLoad({ filter: /./, namespace: "library" }, ({ path: name }) => ({
      contents: `export * from "./libraries/${name}.cjs"; export { default } from "./libraries/${name}.cjs";`,
    }));
  },
};

/** The table of architectures is as large as the program, and most commands never read it. */
const tableApart = {
  name: "table-apart",
  setup({ onResolve, onLoad }) {
    onResolve({ filter: /^\.\/table\.generated\.ts$/ }, () => ({ path: "table", namespace: "table" }));
    onResolve({ filter: /./, namespace: "table" }, ({ path: file }) => ({ path: file, external: true }));
    onLoad({ filter: /./, namespace: "table" }, () => ({ contents: 'export { TABLE } from "./table.cjs";' }));
  },
};

fs.rmSync("dist/bin", { recursive: true, force: true });

/** These commands need no writer. They run from a bundle without writers and other commands, which parses sooner. */
const READING = ["inspect", "show", "verify", "latest"];
const onlyReading = {
  name: "only-reading",
  setup({ onResolve }) {
    onResolve({ filter: /^\.\/commands\// }, ({ path: file }) =>
      READING.includes(path.basename(file, ".ts")) ? undefined : { path: file, external: true },
    );
    onResolve({ filter: /^\.\/(target|write)/ }, ({ path: file, kind, importer }) =>
      kind === "dynamic-import" && path.basename(importer) === "format.ts" ? { path: file, external: true } : undefined,
    );
  },
};

const bundle = (entryPoints, ...plugins) =>
  build({
    ...forNode,
    entryPoints,
    plugins: [...plugins, tableApart, librariesApart],
    // Parsing is a quarter of a short command's time. `node --enable-source-maps` gives stack traces their names back.
    minify: !process.argv.includes("--readable"),
    sourcemap: true,
    sourcesContent: false,
    lineLimit: 200,
    // Modules that find files by their own URL lie one folder below dist/, as the bundles do.
    define: { "import.meta.url": "bundleUrl" },
    banner: { js: '"use strict";\nconst bundleUrl = require("node:url").pathToFileURL(__filename).href;' },
  });

await bundle({ "reading-commands": "src/cli/main.ts" }, onlyReading);
await bundle({
  "all-commands": "src/cli/main.ts",
  sidecar: "src/sidecar/main.ts",
  worker: "src/engine/worker.ts",
  table: "src/models/transformers/table.generated.ts",
});

const launcher = `#!/usr/bin/env node
require(${JSON.stringify(READING)}.includes(process.argv[2]) ? "./reading-commands.cjs" : "./all-commands.cjs");
`;
fs.writeFileSync("dist/bin/restitch.cjs", launcher, { mode: 0o755 });

const withLibraries = await Promise.all([
  build({ ...forNode, entryPoints: libraries, minifyWhitespace: true, lineLimit: 200 }),
  build({
    ...common,
    entryPoints: [
      { in: "src/cli/page/main.ts", out: "page" },
      { in: "src/cli/page/page.css", out: "page" },
      { in: "src/cli/page/series.ts", out: "series" },
    ],
    minify: true,
    target: "es2022",
  }),
]);

// What is bundled is redistributed, so its licences go with it.
const inputs = withLibraries.flatMap(({ metafile }) => Object.keys(metafile.inputs));
const packages = new Set(inputs.flatMap((file) => /.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(file) ?? []));
const licences = [...packages].sort().map((folder) => {
  const read = (name) => fs.readFileSync(path.join(folder, name), "utf8");
  const { name, license, author } = JSON.parse(read("package.json"));
  const texts = fs.readdirSync(folder).filter((file) => /^licen[cs]e/i.test(file));
  return `# ${name}\n\n${texts.map(read).join("\n") || `${license} licence, by ${author?.name ?? author}`}`;
});
fs.writeFileSync("dist/bin/LICENSES.txt", licences.join("\n\n"));
