import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";

export const CHECKOUT = fileURLToPath(new URL("../..", import.meta.url));

const git = (cwd, ...args) => execFileSync("git", args, { cwd, encoding: "utf8", stdio: "pipe" });

/** The working tree as a fresh repository, so that no build sees this checkout's dist/ or node_modules/. */
export function copyRepository(target) {
  const files = git(CHECKOUT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0");
  for (const file of files.filter((name) => name && fs.existsSync(path.join(CHECKOUT, name))))
    fs.cpSync(path.join(CHECKOUT, file), path.join(target, file));
  git(target, "init", "--quiet");
  git(target, "add", "--all");
  git(target, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Test");
}
