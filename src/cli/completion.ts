// Shell completion. The script that `completion` prints calls `complete` with the words typed so far.
import type { Command } from "commander";
import { print } from "./output.ts";

/** The answer that leaves a word to the shell, which completes paths. */
const PATHS = ":0";

export function addCompletion(program: Command): void {
  program
    .command("completion")
    .summary("print a script that completes commands and flags in a shell")
    .addArgument(program.createArgument("<shell>").choices(["bash", "zsh", "fish", "powershell"]))
    .action(async (shell) => {
      (await import("@bomb.sh/tab")).script(shell, program.name(), program.name());
      if (shell === "bash") print(`compopt -o default ${program.name()}`);
    });
  program
    .command("complete", { hidden: true })
    .argument("[words...]")
    .action(async (words: string[]) => {
      if (words.length > 1 && !words.at(-1)?.startsWith("-")) return print(PATHS);
      const root = new (await import("@bomb.sh/tab")).RootCommand();
      for (const command of program.commands.filter((it) => it.summary())) {
        const known = root.command(command.name(), command.summary());
        for (const option of command.options) known.option(option.name(), option.description);
      }
      root.parse(words);
    });
}
