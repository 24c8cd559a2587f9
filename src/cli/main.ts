#!/usr/bin/env node
import { createRequire } from "node:module";
import { Command, CommanderError } from "commander";
import { spellOptionsWith } from "../option-names.ts";
import { asFlag } from "./arguments.ts";
import { COMMANDS } from "./commands.ts";
import { EXIT_FAILED, reportFailure } from "./exit.ts";
import { say } from "./output.ts";

spellOptionsWith(asFlag);

const { version, description } = createRequire(import.meta.url)("../../package.json");

const program = new Command("restitch")
  .description(description)
  .version(version)
  .exitOverride()
  .configureOutput({ outputError: (message) => say(message.trimEnd()) })
  .showHelpAfterError("(--help shows the usage)");

for (const define of COMMANDS) {
  define(program)
    .option("--json", "print the result as JSON")
    .option("--verbose", "print everything that was left out, and stack traces");
}

// A reader such as `head` may close the pipe early, which is no failure of ours.
process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  if (error.code !== "EPIPE") reportFailure(error, false);
  process.exit();
});

program.parseAsync().catch((error) => {
  if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : EXIT_FAILED;
  else reportFailure(error, process.argv.includes("--verbose"));
});
