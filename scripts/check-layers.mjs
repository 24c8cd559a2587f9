// Checks that imports in src/ point down the rooms of docs/architecture.md, and never in a circle.
import { cruise } from "dependency-cruiser";

const LAYERS = [
  ["cli"],
  ["index.ts"],
  ["operations"],
  ["training"],
  ["frameworks"],
  ["formats"],
  ["layouts", "models"],
  ["state"],
  ["engine"],
  ["encodings"],
  ["storage", "comm"],
  ["tensor"],
  ["errors.ts", "concurrency.ts", "limits.ts"],
];

const layerOf = (file) => LAYERS.findIndex((rooms) => rooms.includes(file.split("/")[1]));

const { output } = await cruise(["src"], {
  includeOnly: "^src/",
  tsPreCompilationDeps: "specify",
  validate: true,
  ruleSet: {
    forbidden: [
      {
        name: "circle",
        severity: "error",
        from: {},
        to: { circular: true, viaOnly: { dependencyTypesNot: ["type-only", "dynamic-import"] } },
      },
    ],
  },
});

const faults = output.summary.violations.map(({ from, to }) => `${from} imports ${to} in a circle`);
let imports = 0;
for (const { source, dependencies } of output.modules) {
  if (layerOf(source) < 0) faults.push(`${source} is in no room`);
  for (const { resolved } of dependencies) {
    imports++;
    if (layerOf(resolved) < layerOf(source)) faults.push(`${source} imports ${resolved}, which is above it`);
  }
}
if (imports === 0) faults.push("no imports were found, so nothing was checked");

console.log(faults.join("\n") || `${imports} imports in ${output.modules.length} modules point down`);
process.exitCode = faults.length > 0 ? 1 : 0;
