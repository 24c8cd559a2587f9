// Writes the Python package's types of options and results from the library's, so that the two cannot drift apart.
// With --check it writes nothing, and fails if the committed module is out of date.
import fs from "node:fs";
import ts from "typescript";

const GENERATED = "python/restitch_checkpoint/types.py";
/** The types to mirror, by the file that exports them. Options become a `TypedDict`, and the rest dataclasses. */
const MIRRORED = {
  "src/index.ts": [
    ...["Progress", "OpenOptions", "ConvertOptions", "ConvertResult", "ImportOptions", "ImportResult"],
    ...["VerifyOptions", "VerifyResult", "DiffOptions", "DiffResult", "RepairOptions", "RepairResult"],
    ...["LatestOptions", "LatestResult", "PruneOptions", "PruneResult"],
    ...["StepsOptions", "StepsResult", "WatchResult", "WatchOptions", "AverageOptions", "AverageResult"],
  ],
  "src/sidecar/files/reader.ts": ["ReaderOptions"],
};
/** Ctrl-C stands for the first. The second is a hook into a Node program. */
const LEFT_OUT = ["signal", "afterImport"];
/** What TypeScript's types do not say. */
const FLOATS = [
  "atol",
  "rtol",
  "value",
  "weight",
  "ema",
  "interval",
  "rms",
  "greatest",
  "change",
  "secondMoment",
  "ratio",
];
const PATHS = ["config", "indexFrom", "mergeLora", "output", "rules", "tokenizer"];

const { config } = ts.readConfigFile("tsconfig.json", ts.sys.readFile);
const program = ts.createProgram(Object.keys(MIRRORED), ts.parseJsonConfigFileContent(config, ts.sys, ".").options);
const checker = program.getTypeChecker();
const { TypeFlags, SymbolFlags } = ts;

const snakeCase = (name) => (name === "from" ? "from_" : name.replace(/[A-Z]/g, (it) => `_${it.toLowerCase()}`));
const capitalized = (name) => name[0].toUpperCase() + name.slice(1);

function docstring(symbol) {
  const text = ts
    .displayPartsToString(symbol?.getDocumentationComment(checker))
    .replace(/\{@link (.*?) ?\}/g, "`$1`")
    .replace(/`[a-z]+[A-Z]\w*`/g, snakeCase)
    .replace(/\btrue\b|\bfalse\b/g, capitalized)
    .replaceAll("\n", "\n    ");
  return text ? [`    """${text}"""`] : [];
}

/** Each class's source, after those that it refers to. */
const classes = new Map();

/** `field` is the property that has this type, in the class `owner`. */
function spell(type, field, owner, isOption) {
  const members = type.isUnion() ? type.types.filter(({ flags }) => !(flags & TypeFlags.Undefined)) : [type];
  const literals = members.filter((it) => it.isStringLiteral()).map(({ value }) => JSON.stringify(value));
  const names = literals.length > 0 ? [`Literal[${literals.sort().join(", ")}]`] : [];
  const records = [];
  for (const member of members.filter((it) => !it.isStringLiteral())) {
    if (member.flags & TypeFlags.BooleanLike) names.push("bool");
    else if (member.flags & TypeFlags.NumberLike) names.push(FLOATS.includes(field) ? "float" : "int");
    else if (member.flags & TypeFlags.String) names.push(isOption && PATHS.includes(field) ? "StrPath" : "str");
    else if (field === "onProgress") names.push("Callable[[Progress], object]");
    else if (field === "onStep") names.push("Callable[[WatchedStep], object]");
    else if (field === "rules") names.push("Sequence[Mapping[str, Any]]");
    else if (checker.isArrayType(member)) {
      const item = spell(checker.getTypeArguments(member)[0], field.replace(/s$/, ""), owner, isOption);
      names.push(`${isOption ? "Sequence" : "list"}[${item}]`);
    } else if (member.getProperties().length > 0) records.push(member);
    else throw new Error(`${owner}.${field} has no Python type: ${checker.typeToString(member)}`);
  }
  if (records.length > 0) {
    const symbol = type.aliasSymbol ?? records[0].aliasSymbol ?? records[0].symbol;
    const name = symbol.name === "__type" ? owner + capitalized(field) : symbol.name;
    names.push(define(name, symbol, records, isOption));
  }
  return [...new Set(names)].join(" | ");
}

/** A union of `variants` becomes one class, in which a field that some lack is optional. */
function define(name, symbol, variants, isOption) {
  if (classes.has(name)) return name;
  const [required, optional] = [[], []];
  for (const field of new Set(variants.flatMap((variant) => variant.getProperties().map((it) => it.name)))) {
    if (LEFT_OUT.includes(field)) continue;
    const properties = variants.flatMap((variant) => variant.getProperty(field) ?? []);
    const types = properties.map((property) => checker.getTypeOfSymbol(property));
    const mayLack =
      properties.length < variants.length ||
      properties[0].flags & SymbolFlags.Optional ||
      types[0].types?.some(({ flags }) => flags & TypeFlags.Undefined);
    const type = spell(checker.getUnionType(types), field, name, isOption);
    const none = mayLack ? (isOption ? " | None" : " | None = None") : "";
    (mayLack ? optional : required).push(`    ${snakeCase(field)}: ${type}${none}`, ...docstring(properties[0]));
  }
  const source = (head, ...fields) => [head, ...docstring(symbol), ...fields].join("\n");
  if (!isOption)
    classes.set(name, source(`@dataclass(frozen=True, kw_only=True)\nclass ${name}:`, ...required, ...optional));
  else if (optional.length === 0) classes.set(name, source(`class ${name}(TypedDict):`, ...required));
  else {
    const base = required.length > 0 ? `_Required${name}` : "TypedDict";
    if (required.length > 0) classes.set(base, [`class ${base}(TypedDict):`, ...required].join("\n"));
    classes.set(name, source(`class ${name}(${base}, total=False):`, ...optional));
  }
  return name;
}

for (const [file, names] of Object.entries(MIRRORED)) {
  const module = checker.getSymbolAtLocation(program.getSourceFile(file));
  for (const name of names) {
    const exported = checker.tryGetMemberInModuleExports(name, module);
    const symbol = exported.flags & SymbolFlags.Alias ? checker.getAliasedSymbol(exported) : exported;
    define(name, symbol, [checker.getDeclaredTypeOfSymbol(symbol)], name.endsWith("Options"));
  }
}

const text = `# Generated from the TypeScript by \`npm run update:api\`. Do not edit.
# ruff: noqa: E501
# fmt: off
"""The options and results of restitch's functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict

StrPath = str | PathLike[str]


${[...classes.values()].join("\n\n\n")}
`;

if (!process.argv.includes("--check")) {
  fs.writeFileSync(GENERATED, text);
} else if (fs.readFileSync(GENERATED, "utf8") !== text) {
  console.error(`${GENERATED} does not match the library. Run npm run update:api and commit the result.`);
  process.exitCode = 1;
}
