// Holds src/ to the rooms of docs/architecture.md: imports point down and never in a circle, and only tensor/ and
// engine/ see how a tensor keeps its pieces.
import path from "node:path";
import { cruise } from "dependency-cruiser";
import ts from "typescript";

/** Rooms on one row do not import each other. */
const LAYERS = [
  ["cli", "sidecar"],
  ["index.ts"],
  ["operations"],
  ["training"],
  ["runs", "transforms"],
  ["checks"],
  ["formats"],
  ["models"],
  ["rules"],
  ["state"],
  ["engine"],
  ["encodings"],
  ["storage", "comm"],
  ["tensor"],
  ["limits.ts", "concurrency.ts"],
  ["errors.ts", "option-names.ts"],
  ["secrets.ts", "collections.ts", "v8-flags.ts"],
];
const SEE_PIECES = ["tensor", "engine"];

const roomOf = (file) => file.split("/")[1];
const layerOf = (file) => LAYERS.findIndex((rooms) => rooms.includes(roomOf(file)));

const { output } = await cruise(["src"], {
  includeOnly: "^src/",
  tsPreCompilationDeps: true,
  validate: true,
  ruleSet: { forbidden: [{ name: "circle", severity: "error", from: {}, to: { circular: true } }] },
});

const faults = output.summary.violations.map(({ from, cycle }) =>
  ["a circle:", from, ...cycle.map(({ name }) => name)].join(" "),
);
let imports = 0;
for (const { source, dependencies } of output.modules) {
  if (layerOf(source) < 0) faults.push(`${source} is in no room`);
  for (const { resolved } of dependencies) {
    imports++;
    if (roomOf(resolved) === roomOf(source) || layerOf(resolved) > layerOf(source)) continue;
    faults.push(`${source} imports ${resolved}, which is not below it`);
  }
}
if (imports === 0) faults.push("no imports were found, so nothing was checked");

const { config } = ts.readConfigFile("tsconfig.json", ts.sys.readFile);
const { fileNames, options } = ts.parseJsonConfigFileContent(config, ts.sys, ".");
const program = ts.createProgram(fileNames, options);
const checker = program.getTypeChecker();

/** Whether `node` is the name in `tensor.pieces` or in `{ pieces } = tensor`. */
function readsPieces(node) {
  if (!ts.isIdentifier(node) || node.text !== "pieces") return false;
  const { parent } = node;
  const owner = ts.isPropertyAccessExpression(parent)
    ? parent.expression
    : ts.isBindingElement(parent) && parent.parent;
  return owner && owner !== node && checker.getTypeAtLocation(owner).getNonNullableType().symbol?.name === "Tensor";
}

let allowedReads = 0;
for (const name of fileNames) {
  const file = path.relative(".", name);
  const visit = (node) => {
    if (!readsPieces(node)) return void ts.forEachChild(node, visit);
    if (SEE_PIECES.includes(roomOf(file))) allowedReads++;
    else faults.push(`${file} reads a tensor's pieces: call piecesIn or sourcesOf`);
  };
  visit(program.getSourceFile(name));
}
if (allowedReads === 0) faults.push("no use of pieces was found, so none would be noticed");

console.log([...new Set(faults)].join("\n") || `${imports} imports in ${output.modules.length} modules point down`);
process.exitCode = faults.length > 0 ? 1 : 0;
