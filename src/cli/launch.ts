#!/usr/bin/env node
// Runs the bundled command line from the bytecode that the build saved, which shortens start-up.
import fs from "node:fs";
import { createRequire } from "node:module";
import { bytecodeFile, compileBundle } from "./bytecode.ts";

const bundle = new URL("main.cjs", import.meta.url);
const saved = bytecodeFile(bundle);
const script = compileBundle(bundle, fs.existsSync(saved) ? fs.readFileSync(saved) : undefined);
script.runInThisContext()(createRequire(bundle), bundle.href);
