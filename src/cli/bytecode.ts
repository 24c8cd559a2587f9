// How the build and the launcher both compile the command line's bundle.
import fs from "node:fs";
import { fileURLToPath } from "node:url";
import { Script } from "node:vm";

/** Bytecode serves only the Node that made it. Any other finds no file, and compiles the source. */
export function bytecodeFile(bundle: URL): URL {
  return new URL(`${bundle.href}.${process.version}-${process.platform}-${process.arch}.bin`);
}

/** A script whose value is a function of `require` and the bundle's URL. */
export function compileBundle(bundle: URL, cachedData?: Buffer): Script {
  const source = `(function (require, bundleUrl) {${fs.readFileSync(bundle, "utf8")}\n})`;
  return new Script(source, { filename: fileURLToPath(bundle), cachedData });
}
