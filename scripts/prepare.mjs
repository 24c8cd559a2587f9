// Runs ahead of the build in npm's `prepare`, so that `npm install --global GIT_URL` works.
//
// npm prepares a git package with an install of its own inside a temporary clone, and that inherits `--global`. So it
// installs no build tools, and puts a link to the clone where the package is about to be unpacked. Both are mended
// here. `bundleDependencies` makes npm unpack this package before any other, so that nothing else is in that folder yet.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";

const { env } = process;

if (env._PACOTE_NO_PREPARE_ && (env.npm_config_global === "true" || env.npm_config_location === "global")) {
  const place = path.join(env.npm_config_global_prefix, "lib", "node_modules", env.npm_package_name);
  if (fs.lstatSync(place, { throwIfNoEntry: false })?.isSymbolicLink()) {
    fs.unlinkSync(place);
    fs.mkdirSync(place);
  }
  const here = ["--global=false", "--location=project", `--prefix=${process.cwd()}`];
  execFileSync("npm", ["ci", ...here, "--include=dev", "--ignore-scripts", "--no-audit"], { stdio: "inherit" });
}
