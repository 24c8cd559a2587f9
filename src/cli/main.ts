#!/usr/bin/env node
import { createRequire } from "node:module";
import { Command, CommanderError } from "commander";
import { withDetails } from "../errors.ts";
import { spellOptionsWith } from "../option-names.ts";
import { tuneV8 } from "../v8-flags.ts";
import { asFlag } from "./arguments.ts";
import { defineCareCommands } from "./care-commands.ts";
import { defineCommands } from "./commands.ts";
import { addCompletion } from "./completion.ts";
import { EXIT_FAILED, printErrorJson, reportFailure } from "./exit.ts";
import { say } from "./output.ts";

const USAGE_HINT = "--help shows the usage";

tuneV8();
spellOptionsWith(asFlag);

const { version, description } = createRequire(import.meta.url)("../../package.json");

const program = new Command("restitch")
  .description(description)
  .version(version)
  .exitOverride()
  .configureHelp({ subcommandTerm: (command) => `${command.name()} ${command.usage()}` })
  .configureOutput({ outputError: (message) => say(message.trimEnd()) })
  .showHelpAfterError(`(${USAGE_HINT})`);

for (const command of [...defineCommands(program), ...defineCareCommands(program)]) {
  command
    .option("--json", "print the result as JSON")
    .option("--verbose", "print everything that was left out, and stack traces");
}

addCompletion(program);

// Known without the parser, which may be what fails.
const flags = { json: process.argv.includes("--json"), verbose: process.argv.includes("--verbose") };

// A reader such as `head` may close the pipe early, which is no failure of ours.
process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  if (error.code !== "EPIPE") reportFailure(withDetails(error, { file: "standard output" }));
  process.exit();
});

// A message that cannot be written must neither stop the job nor change its exit code.
process.stderr.on("error", () => {});

// Node would exit with 1, which means that damage was found.
process.on("uncaughtException", (error) => {
  reportFailure(error, flags);
  process.exit();
});

program.parseAsync().catch((error) => {
  if (!(error instanceof CommanderError)) reportFailure(error, flags);
  else if (error.exitCode !== 0) {
    if (flags.json) printErrorJson("usage", error.message.replace(/^error: /, ""), { hint: USAGE_HINT });
    process.exitCode = EXIT_FAILED;
  }
});
